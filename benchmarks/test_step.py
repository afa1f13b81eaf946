"""A step of the paper's networks, beside stock PyTorch."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from benchmarks import stock
from benchmarks.memory import peak_bytes
from relfast.data.images import Images
from relfast.engine import accelerate
from relfast.recipes import build, costs, presets
from relfast.recipes.config import Config
from relfast.system import hardware
from relfast.system.size import Size

NETWORKS = {
    "cifar10": ("paper-cifar10", {}),
    "cifar10-one-pass": ("paper-cifar10", {"updates": "one-pass"}),  # Stock's step still alternates.
    "cifar10-batchnorm": ("paper-cifar10-lr", {}),
    "cifar10-tanh": ("paper-cifar10-tanh", {}),
    "cifar10-nonorm": ("paper-cifar10-nonorm", {}),
    "cat64": ("paper-cat64", {}),
    "cat64-spectral": ("paper-cat64", {"critic_norm": "spectral"}),
    "cat128": ("paper-cat128", {}),
    "cat128-spectral": ("paper-cat128", {"critic_norm": "spectral"}),
    "cat256": ("paper-cat256", {}),
    "cat256-spectral": ("paper-cat256", {"critic_norm": "spectral"}),
    "fast": ("fast", {}),  # Stock's step takes Adam, where this has Muon.
}
LOSSES = ["rasgan-gp", "rasgan-r1", "rasgan-r1r2", "rasgan"]
LARGE_BATCH = 512 if torch.cuda.is_available() else 128
CASES = list(itertools.product(NETWORKS, LOSSES, [32, LARGE_BATCH], ["fp32", "bf16"]))


def ours(config, images, device, compiled):
    step = build.step(config, Images.of(images), device)
    if compiled:
        assert accelerate.compile_step(step)
    run, numbers = accelerate.runner(step), itertools.count()
    return lambda: run(next(numbers))


def prepared(network, loss, batch, precision, device):
    if precision == "bf16" and not hardware.has_bfloat16(device):
        pytest.skip("this device has no bfloat16")
    preset, flags = NETWORKS[network]
    flags = flags | {"loss": loss, "batch_size": batch, "precision": precision}
    config = Config(**presets.PRESETS[preset](presets.Situation(flags, device, Size(32, 32), 50_000)) | flags)
    # A step that learns nothing costs the same, and cannot diverge on random pixels.
    config = dataclasses.replace(config, lr_critic=1e-8, lr_generator=1e-8)
    shape = (64, config.size.height, config.size.width, config.channels)
    return config, np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize(("network", "loss", "batch", "precision"), CASES)
def test_uncompiled(race, device, network, loss, batch, precision):
    config, images = prepared(network, loss, batch, precision, device)
    makers = {
        "relfast": lambda: ours(config, images, device, compiled=False),
        "stock fp32": lambda: stock.Stock(config, images, device),
        "tuned": lambda: stock.tuned(config, images, device, compiled=False),
    }
    race(
        "Steps, neither compiled",
        f"{network} {loss} {batch} {precision}",
        peak_bytes={name: peak_bytes(makers[name], device) for name in ("relfast", "stock fp32")},
        contestants={name: make() for name, make in makers.items()},
        seconds=6,
        flops=costs.Costs.of(config).step_flops,
        precision=precision,
    )


@pytest.mark.parametrize(("network", "loss", "batch", "precision"), CASES)
def test_compiled(race, device, network, loss, batch, precision):
    config, images = prepared(network, loss, batch, precision, device)
    contestants = {
        "relfast": ours(config, images, device, compiled=True),
        "stock fp32": stock.Stock(config, images, device),
        "tuned": stock.tuned(config, images, device, compiled=True),
        "tuned, uncompiled": stock.tuned(config, images, device, compiled=False),
        "relfast, uncompiled": ours(config, images, device, compiled=False),
    }
    case = f"{network} {loss} {batch} {precision}"
    race(
        "Steps, compiled",
        case,
        contestants,
        seconds=10,
        flops=costs.Costs.of(config).step_flops,
        precision=precision,
    )
