"""Runs a run's self-checks on made-up images, and times its step beside stock PyTorch's."""

import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from relfast.data.images import Images
from relfast.engine import accelerate
from relfast.ops import extension
from relfast.recipes import build, presets
from relfast.recipes.config import Config
from relfast.stock.trainer import Stock
from relfast.system import hardware
from relfast.system.size import Size

_SIZE, _IMAGES = Size(32, 32), 256
_ROUNDS, _SECONDS_A_ROUND, _STEPS_AT_ONCE = 5, 0.3, 4


def _config(device: torch.device) -> Config:
    """The default recipe for a large set, but with Adam, so that both sides do the same sums."""
    values = presets.fast(presets.Situation({}, device, _SIZE, images=50_000))
    values.update(optimiser="adam", precision=hardware.auto_precision(device))
    return Config(**values)


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < _SECONDS_A_ROUND:
        for _ in range(_STEPS_AT_ONCE):
            step()
        torch.get_device_module(device).synchronize(device)
        steps += _STEPS_AT_ONCE
    return (time.perf_counter() - start) / steps


def _timed(steps: list[Callable[[], object]], device: torch.device) -> list[float]:
    """They take turns, so that a busy machine slows them alike. The median drops the cold first round."""
    rounds = [[_seconds(step, device) for step in steps] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def run(device: torch.device) -> tuple[dict[str, str], bool]:
    """The rows of a report, and whether everything that was tried has passed."""
    config = _config(device)
    pixels = np.random.default_rng(0).integers(0, 256, (_IMAGES, *_SIZE, config.channels), np.uint8)
    step = build.step(config, Images.of(pixels), device)
    take_step, problems = accelerate.checked(step, hardware.can_compile(device))

    rows = {"checked": f"{device}: {config.loss}, {_SIZE}, batch {config.batch_size}, Adam"}
    why_not_tried = {
        accelerate.KERNELS: extension.problem(device.type),
        accelerate.COMPILER: "a compiler that it needs is missing",
        accelerate.GRAPH: "that is for GPUs",
    }
    for level, reason in why_not_tried.items():
        if level not in problems:
            rows[level] = f"not tried, as {reason}"
        else:
            rows[level] = f"FAILED: {problems[level]}" if problems[level] else "passed"

    numbers = itertools.count()
    stock, ours = _timed([Stock(config, pixels, device), lambda: take_step(next(numbers))], device)
    rows["stock PyTorch"] = f"{1000 * stock:.2f} ms a step (eager, fp32)"
    rows["relfast's step"] = f"{1000 * ours:.2f} ms a step ({config.precision}): {stock / ours:.1f}x as fast"
    return rows, not any(problems.values())
