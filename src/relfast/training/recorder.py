"""Everything that a run writes as it goes: the log, scores, pictures and saves."""

import time

import numpy as np
import torch

from relfast import scores
from relfast.config import Config
from relfast.models.sampler import Sampler
from relfast.runs import files, generator_file
from relfast.runs.folder import Progress, RunFolder
from relfast.runs.log import Line, Log
from relfast.runs.pictures import save_grid
from relfast.training.step import Step

_GRID_PIXELS = 2**22
_GRID_SEED, _SCORE_SEED = 0, 1
_SECONDS_BETWEEN_CURVES = 60


class Recorder:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        step: Step,
        images: np.ndarray,
        metric: scores.Metric | None,
        done: int,
    ) -> None:
        self._config, self._folder, self._step, self._metric = config, folder, step, metric
        self.log = Log(folder.metrics, done)
        self._sampler, self._sampler_step = Sampler(config).to(step.device), -1
        self._best = files.load_tensors(folder.best)[1]["score"] if folder.best.exists() else float("inf")
        self._grid = min(64, _GRID_PIXELS // (config.size.width * config.size.height))
        self._curves_drawn = time.monotonic()
        save_grid(folder.reals, torch.cat([*scores.real_batches(images, min(self._grid, len(images)))]))
        # The reals wait for the first score, so that they do not delay the first step.
        self._unread_reals: np.ndarray | None = images

    def sampler(self, done: int) -> Sampler:
        if done != self._sampler_step:
            self._sampler.adopt(self._step.sampling_weights())
            self._sampler_step = done
        return self._sampler

    def score(self, done: int) -> Line:
        """What a scored step adds to its line."""
        if not self._metric:
            return {}
        config, sampler = self._config, self.sampler(done)
        if self._unread_reals is not None:
            self._metric.set_reals(scores.real_batches(self._unread_reals, config.eval_samples))
            self._unread_reals = None
        score = self._metric.score(sampler.batches(config.eval_samples, _SCORE_SEED))
        result = {"metric": config.metric, "score": score, "score_samples": config.eval_samples}
        if score < self._best:
            self._best = score
            generator_file.save(self._folder.best, sampler, step=done, **result)
        return result

    def write_line(self, progress: Progress, score: Line) -> None:
        self.log.append(
            {
                "step": progress.step,
                "images": progress.step * self._step.images_per_step,
                "train_seconds": round(progress.train_seconds, 3),
                "wall_seconds": round(progress.wall_seconds, 3),
                **self._step.history.summary(progress.step, self._config.log_every),
                "skipped_updates": self._step.skipped_updates(progress.step),
                **score,
            }
        )

    def draw(self, done: int, final: bool = False) -> None:
        save_grid(self._folder.grid(done), self.sampler(done).sample(self._grid, _GRID_SEED))
        if final or time.monotonic() - self._curves_drawn > _SECONDS_BETWEEN_CURVES:
            from relfast.runs.curves import save_curves  # matplotlib would delay the first step.

            save_curves(
                self._folder.curves, self.log.lines, f"{self._config.loss}, preset {self._config.preset}"
            )
            self._curves_drawn = time.monotonic()

    def save(self, progress: Progress, final: bool = False) -> None:
        self._folder.save_checkpoint(self._step.state(), progress)
        generator_file.save(self._folder.generator, self.sampler(progress.step), step=progress.step)
        self.draw(progress.step, final)
