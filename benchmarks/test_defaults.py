"""The default steps as they really run, beside the same work in tuned stock PyTorch."""

import itertools

import pytest
import torch

from benchmarks import stock
from benchmarks.stock_defaults import StockDefaults
from relfast.engine import accelerate
from relfast.runs import plan
from relfast.system import hardware
from relfast.system.size import Size

# Each size, and a number of images at which its defaults are those of CIFAR-10 or of a folder of photos.
IMAGES = {32: 10_000, 128: 64, 256: 64}


@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("side", IMAGES)
def test_default_step(race, device, side, precision, is_quick):
    if precision == "auto" and not hardware.has_bfloat16(device):
        precision = "fp32"  # The baseline has no loss scaling for float16.
    images = torch.randint(256, (IMAGES[side], 3, side, side), dtype=torch.uint8)
    # A step that learns nothing costs the same, and cannot diverge on random pixels.
    flags = {"lr_critic": 1e-8, "lr_generator": 1e-8, "metric": "none", "precision": precision}
    run = plan.make(flags | {"data": images, "size": Size(side, side)}, None)
    torch.compiler.reset()
    rivals = {"tuned, uncompiled": StockDefaults(run, compiled=False)}
    if not (is_quick and device.type == "cpu"):  # There compiling takes minutes, and gains stock little.
        rivals = {"tuned": StockDefaults(run, compiled=True)} | rivals
    if device.type == "cuda":
        rivals = {name: stock.graphed(rival) for name, rival in rivals.items()}
    config, numbers = run.config, itertools.count()
    take_step, problems = accelerate.checked(run.step(), config.compile == "on")
    assert not any(problems.values())
    race(
        "The default steps",
        f"{side} px, {config.preset}, {config.precision}, compile {config.compile}",
        {"relfast": lambda: take_step(next(numbers)), **rivals},
        seconds=12,
        flops=run.networks.costs.step_flops + run.networks.costs.optimiser_flops,
        precision=config.precision,
    )
