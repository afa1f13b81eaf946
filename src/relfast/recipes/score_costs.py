"""How long a score takes, and so when a run is scored and on how many images."""

import math

import torch

from relfast import scores
from relfast.recipes.costs import Costs, flops_per_second
from relfast.scores.metric import Metric

_FLOPS_A_SCORE = {"cpu": 4.2e12, "cuda": 3e13}
_CPU_FLOPS_PER_SECOND = 4.5e11  # A feature network runs nearer the peak than training does.
_FEWEST_SAMPLES, _SWD_SAMPLES = 128, 1024
_STEPS_UNIT = {"cpu": 500, "cuda": 1000}
_QUICK_SHARE, _FULL_SHARE = 1 / 12, 1 / 20  # Of the time in training.


def quick_samples(metric: Metric | None, device: torch.device) -> int:
    """It follows from the metric and the device alone, so that runs' scores compare."""
    if not metric or metric.name == "swd":
        return _SWD_SAMPLES
    return min(8192, max(_FEWEST_SAMPLES, 2 ** int(math.log2(_FLOPS_A_SCORE[device.type] / metric.flops))))


def score_seconds(costs: Costs, metric: Metric | None, samples: int, reals: int = 0) -> float:
    flops: float = samples * costs.generator.flops
    if metric:
        flops += (samples + reals) * metric.flops + metric.final_flops
    is_card = costs.device.type == "cuda"
    return max(flops, 1) / (flops_per_second(costs.device, "fp32") if is_card else _CPU_FLOPS_PER_SECOND)


def interval(costs: Costs, metric: Metric | None, samples: int) -> int:
    """A round number of steps at which scoring stays a small part of the run."""
    one, whole = score_seconds(costs, metric, samples), costs.run_seconds
    # The reals and the first step take a turn each. With no score on the way, there would be no best to keep.
    turns = max(2, int(_QUICK_SHARE * whole / one) - 2)
    seconds, unit = max(whole / min(turns, 50), one / _QUICK_SHARE), _STEPS_UNIT[costs.device.type]
    return unit * math.ceil(seconds / costs.step_seconds / unit)


def takes_full_score(costs: Costs, metric: Metric | None, images: int) -> bool:
    """What `--full-score auto` means. A target is a claim about FID, so it is always checked in full."""
    if not metric or metric.name == "swd":
        return False
    quick = score_seconds(costs, metric, scores.FULL_SAMPLES, images) <= _FULL_SHARE * costs.run_seconds
    return quick or (metric.name == "fid" and costs.config.target_score is not None)
