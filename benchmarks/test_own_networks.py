"""The step of `relfast.fit` on the examples' networks, beside a careful loop in stock PyTorch."""

import itertools

import pytest
import torch

from benchmarks import stock
from benchmarks.careful_loop import CarefulLoop
from examples import r3gan, stylegan2
from relfast.api import calling
from relfast.engine import accelerate
from relfast.recipes.own import Own
from relfast.runs import plan
from relfast.system import hardware

IMAGES = torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)
# Both sides take Adam and no augmentation. A step that learns nothing costs the same, and cannot diverge.
SAME_WORK = {
    "optimiser": "adam",
    "augment": "none",
    "metric": "none",
    "lr_critic": 1e-8,
    "lr_generator": 1e-8,
}


def ours(example, precision, compiled):
    own = Own(generator=example.Generator(), critic=example.Critic())
    flags = calling.flags(example.SETTINGS | SAME_WORK | {"precision": precision})
    planned = plan.make(flags | {"data": IMAGES}, None, own=own)
    step = planned.step()
    (take_step, problems), numbers = accelerate.checked(step, compiled), itertools.count()
    assert not any(problems.values())
    return planned.config, lambda: take_step(next(numbers))


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("example", [stylegan2, r3gan], ids=["stylegan2", "r3gan"])
def test_own_networks(race, device, example, precision):
    if precision == "bf16" and not hardware.has_bfloat16(device):
        precision = "fp32"
    config, compiled = ours(example, precision, compiled=True)

    def careful(compiled):
        loop = CarefulLoop(example.Generator(), example.Critic(), IMAGES, config, compiled)
        return stock.graphed(loop) if device.type == "cuda" else loop

    contestants = {
        "relfast": compiled,
        "careful": careful(compiled=False),
        "careful, compiled": careful(compiled=True),
        "relfast, uncompiled": ours(example, precision, compiled=False)[1],
    }
    race("Your own networks", f"{example.__name__} {precision}", contestants, seconds=10)
