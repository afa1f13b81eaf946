import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from relfast import train
from relfast.cli import command
from relfast.data.images import Images
from relfast.recipes import build
from relfast.recipes.config import Recipe
from relfast.recipes.own import Own
from relfast.runs import log, tensor_file
from relfast.runs.folder import RunFolder
from relfast.system.world import ALONE

PAPER_LOSSES = [
    "sgan",
    "rsgan",
    "rasgan",
    "lsgan",
    "ralsgan",
    "hinge",
    "rahinge",
    "wgan-gp",
    "rsgan-gp",
    "rasgan-gp",
]
FUSED_LOSSES = ["sgan", "rsgan", "rasgan", "lsgan", "rlsgan", "ralsgan", "hinge", "rhinge", "rahinge", "wgan"]

# Relative to the largest value. Half precision is computed in float32 and rounded once, at the end.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}

TINY = {"generator_width": 4, "critic_width": 4, "batch_size": 4, "precision": "fp32"}
TINY["anneal"] = 100  # So that a short run, extended, is the same as a longer one.
TINY_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
TINY_FLAGS += ["--device=cpu", "--eval-samples=16", "--size=16", "--metric=swd"]
RUN = Path("run")


def assert_near(actual, expected, tolerance, floor=0.0):
    assert actual.shape == expected.shape
    limit = tolerance * expected.abs().max().item() + floor
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=limit)


def random_images(recipe, count=40):
    shape = (count, recipe.size.height, recipe.size.width, recipe.channels)
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def tiny_step(device="cpu", dtype=None, custom_loss=None, micro_batch=None, world=ALONE, **settings):
    recipe = Recipe(**TINY | settings)
    images = Images.of(random_images(recipe))
    images = dataclasses.replace(images, labels=np.arange(images.count) % max(1, recipe.classes))
    options = {"dtype": dtype, "own": Own(loss=custom_loss), "micro_batch": micro_batch, "world": world}
    step = build.step(recipe, images, torch.device(device), **options)
    step.recipe = recipe
    return step


def disturbed(step):
    """Layers that start at zero would hide the gradients behind them, and leave gates to rounding."""
    torch.manual_seed(0)
    for network in (step.critic, step.generator):
        network.master.add_(0.05 * torch.randn_like(network.master))
        network.refresh()
    return step


def advance(step, numbers):
    for number in numbers:
        step.seek(number)
        step()


def snapshot(step):
    return {name: tensor.clone() for name, tensor in step.state().items()}


def train_tiny(*flags, **options):
    return train.main([*TINY_FLAGS, *map(str, flags)], **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def start(*flags, out=RUN, **options):
    """Trains on the `data` fixture."""
    return train_tiny("--data=data.npz", "--out", out, *flags, **options)


def weights(folder):
    return [
        RunFolder(folder).checkpoints.load().state,
        tensor_file.load_tensors(folder / "generator.safetensors")[0],
    ]


def losses(folder):
    return [
        {k: v for k, v in line.items() if "seconds" not in k} for line in log.read(folder / "metrics.jsonl")
    ]


def assert_same_run(folder, other):
    torch.testing.assert_close(weights(Path(folder)), weights(Path(other)), rtol=0, atol=0)
    assert losses(Path(folder)) == losses(Path(other))


def error_of(main, flags, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        command.run(lambda: main(list(map(str, flags))))
    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2
    assert line.startswith("error: ")
    return line


class LargestTensor(TorchDispatchMode):
    """Notes the bytes of the largest tensor that any operation makes."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result
