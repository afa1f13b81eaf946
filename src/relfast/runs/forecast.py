"""How long a run will take, before its first step. It is only told to the user, and decides nothing."""

import functools
import math
import time

import torch

from relfast.recipes.costs import Costs
from relfast.system import hardware

_SIDE, _SECONDS = 512, 0.1
# The share of a matrix product's speed that whole steps reach on a Zen 5, give or take a third.
_SHARE = {torch.bfloat16: 0.45, torch.float32: 0.7}


@functools.cache
def _cpu_flops_per_second(dtype: torch.dtype) -> float:
    """CPUs differ tenfold, so this one is timed."""
    matrix = torch.ones(_SIDE, _SIDE, dtype=dtype)
    torch.mm(matrix, matrix)  # The first is slow.
    products, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS or not products:
        torch.mm(matrix, matrix)
        products += 1
    return _SHARE[dtype] * products * 2 * _SIDE**3 / elapsed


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
