"""How long a run will take, before its first step. It is only told to the user, and decides nothing."""

import functools
import math
import time

import torch
import torch.nn.functional as F

from relfast.recipes.costs import Costs
from relfast.system import hardware

_BATCH, _CHANNELS, _SIDE, _SECONDS = 8, 128, 16, 0.1
_SHARE = 0.4  # Of one convolution's speed, which whole steps reach on a Zen 5, give or take a third.


@functools.cache
def _cpu_flops_per_second(dtype: torch.dtype) -> float:
    """CPUs differ tenfold, so this one is timed."""
    maps, weight = (
        torch.ones(count, _CHANNELS, side, side, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for count, side in ((_BATCH, _SIDE), (_CHANNELS, 3))
    )
    F.conv2d(maps, weight, padding=1)  # The first is slow.
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS or not calls:
        F.conv2d(maps, weight, padding=1)
        calls += 1
    return _SHARE * calls * 2 * _BATCH * _SIDE**2 * weight.numel() / elapsed


def _step_seconds(costs: Costs, ranks: int) -> float:
    if costs.device.type != "cpu":
        return costs.step_seconds / ranks
    is_half = costs.config.precision == "bf16" and hardware.has_bfloat16(costs.device)
    rate = _cpu_flops_per_second(torch.bfloat16 if is_half else torch.float32)
    return (costs.step_flops / ranks + costs.optimiser_flops) / rate


def seconds_left(costs: Costs, ranks: int, step: int = 0, seconds: float = 0) -> float:
    """Of training. `step` and `seconds` are what the run has behind it."""
    steps, limit = costs.config.steps, costs.config.max_seconds
    for_steps = (steps - step) * _step_seconds(costs, ranks) if steps else math.inf
    return max(0, min(for_steps, (limit or math.inf) - seconds))
