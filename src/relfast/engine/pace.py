"""How long a step takes on this machine."""

import time
from collections.abc import Callable

import torch

from relfast.engine.step import Step


def seconds_a_step(
    step: Step,
    take_step: Callable[[int], None],
    budget: float,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """From at least two steps, and about `budget` seconds, that leave no trace. The ranks agree on it."""

    def timed(numbers: range) -> float:
        start = clock()
        for number in numbers:
            take_step(number)
        torch.get_device_module(step.device).synchronize()
        return step.world.most((clock() - start) / len(numbers))[0]

    with step.rehearsal():
        timed(range(1))  # The libraries choose their kernels in the first step.
        seconds = timed(range(1, 2))
        more = int(budget / seconds) - 2
        return timed(range(2, 2 + more)) if more > 0 else seconds
