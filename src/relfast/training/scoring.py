"""When a run is scored, on how many images, and the scoring itself. Every rank takes part."""

import functools
import math
from typing import Any

import torch

from relfast import scores
from relfast.config import Config
from relfast.data.images import Images
from relfast.models.sampler import Sampler
from relfast.runs.log import Line
from relfast.scores.metric import Generated, Metric
from relfast.training import costs
from relfast.training.step import Step

_FLOPS_A_SCORE = {"cpu": 4.2e12, "cuda": 3e13}
# A feature network runs nearer a CPU's peak than training does. On a GPU it lacks the tensor cores.
_FLOPS_PER_SECOND = {"cpu": 4.5e11, "cuda": 2e13}
_FEWEST_SAMPLES, _SWD_SAMPLES = 128, 1024
_STEPS_UNIT = {"cpu": 500, "cuda": 1000}
# Of the time in training. Together they keep scoring under a fifth of the whole.
_QUICK_SHARE, _FULL_SHARE = 1 / 5, 1 / 20


def quick_samples(metric: Metric | None, device: torch.device) -> int:
    """It follows from the metric and the device alone, so that runs' scores compare."""
    if not metric or metric.name == "swd":
        return _SWD_SAMPLES
    return min(8192, max(_FEWEST_SAMPLES, 2 ** int(math.log2(_FLOPS_A_SCORE[device.type] / metric.flops))))


def _seconds(config: Config, metric: Metric | None, samples: int, reals: int = 0) -> float:
    flops: float = samples * costs.network_costs(config)[0].flops
    if metric:
        flops += (samples + reals) * metric.flops + metric.final_flops
    return flops / _FLOPS_PER_SECOND[torch.device(config.device).type]


def interval(config: Config, metric: Metric | None) -> int:
    """A round number of steps at which scoring stays a small part of the run."""
    one, whole = _seconds(config, metric, config.eval_samples), costs.run_seconds(config)
    # The reals and the first step take a turn each. With no score on the way, there would be no best to keep.
    turns = max(2, int(_QUICK_SHARE * whole / one) - 2)
    seconds, unit = (
        max(whole / min(turns, 50), one / _QUICK_SHARE),
        _STEPS_UNIT[torch.device(config.device).type],
    )
    return unit * math.ceil(seconds / costs.step_seconds(config) / unit)


def takes_full_score(config: Config, metric: Metric | None, images: int) -> bool:
    """What `--full-score auto` means. A target is a claim about FID, so it is always checked in full."""
    if not metric or metric.name == "swd":
        return False
    quick = _seconds(config, metric, scores.FULL_SAMPLES, images) <= _FULL_SHARE * costs.run_seconds(config)
    return quick or (metric.name == "fid" and config.target_score is not None)


class Scorer:
    def __init__(self, config: Config, step: Step, images: Images, metric: Metric | None) -> None:
        self._config, self._step, self._images, self._metric = config, step, images, metric
        self._sampler, self._sampler_step = Sampler(config, images.classes).to(step.device), -1
        # The reals wait for the first score, so that they do not delay the first step.
        self._reference = functools.cache(self._measure_reals)

    def _measure_reals(self, count: int) -> Any:
        return self._metric and self._metric.reference(self._images, count, self._step.world)

    def sampler(self, done: int) -> Sampler:
        if done != self._sampler_step:
            self._sampler.adopt(self._step.sampling_weights())
            self._sampler_step = done
        return self._sampler

    def _score(self, metric: Metric, done: int, samples: int, reals: int) -> Line:
        world = self._step.world
        (score,) = world.most(
            metric.score(self._reference(reals), Generated(self.sampler(done)), samples, world)
        )
        weights = {"score_weights": metric.weights[:16]} if metric.weights else {}
        return {
            "metric": metric.name,
            "score": score,
            "score_samples": samples,
            "score_reals": reals,
            **weights,
        }

    def score(self, done: int, last: bool) -> Line:
        """What a scored step adds to its line."""
        config, metric, images = self._config, self._metric, self._images.count
        if not metric:
            return {}
        quick = self._score(metric, done, config.eval_samples, metric.reals_for(config.eval_samples, images))
        on_target = config.target_score is not None and quick["score"] <= config.target_score
        if config.full_score == "off" or not (last or on_target):
            return quick
        print(f"Scoring {scores.FULL_SAMPLES:,} samples against all {images:,} images.", flush=True)
        full = self._score(metric, done, scores.FULL_SAMPLES, max(2, images))
        return full | {"quick_score": quick["score"], "quick_samples": quick["score_samples"]}
