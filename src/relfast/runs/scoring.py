"""Scores a run as it trains. Every rank takes part."""

import functools
from typing import Any

from relfast import scores
from relfast.engine.step import Step
from relfast.models.sampler import Sampler
from relfast.recipes.score_costs import score_seconds
from relfast.runs.log import Line
from relfast.runs.plan import Plan
from relfast.scores.metric import Generated, Metric

_SECONDS_TO_STOP = 15


class Scorer:
    def __init__(self, plan: Plan, step: Step) -> None:
        self._config, self._images, self._metric = plan.config, plan.images, plan.metric
        self._costs, self._step, self._sampler_step = plan.networks.costs, step, -1
        self._sampler = Sampler(plan.config, plan.images.classes, plan.own.generator).to(step.device)
        # The reals wait for the first score, so that they do not delay the first step.
        self._reference = functools.cache(self._measure_reals)

    def _measure_reals(self, count: int) -> Any:
        return self._metric and self._metric.reference(self._images, count, self._step.world)

    def sampler(self, done: int) -> Sampler:
        if done != self._sampler_step:
            self._sampler.adopt(self._step.generator.result())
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

    @property
    def is_quick(self) -> bool:
        """Whether someone who has asked the run to stop will wait for a quick score."""
        return score_seconds(self._costs, self._metric, self._config.eval_samples) <= _SECONDS_TO_STOP

    def quick_score(self, done: int) -> Line:
        if not self._metric:
            return {}
        samples = self._config.eval_samples
        return self._score(self._metric, done, samples, self._metric.reals_for(samples, self._images.count))

    def score(self, done: int, last: bool) -> Line:
        """What a scored step adds to its line."""
        config, metric, images = self._config, self._metric, self._images.count
        if not metric:
            return {}
        quick = self.quick_score(done)
        on_target = config.target_score is not None and quick["score"] <= config.target_score
        if config.full_score == "off" or not (last or on_target):
            return quick
        print(f"Scoring {scores.FULL_SAMPLES:,} samples against all {images:,} images.", flush=True)
        full = self._score(metric, done, scores.FULL_SAMPLES, max(2, images))
        return full | {"quick_score": quick["score"], "quick_samples": quick["score_samples"]}
