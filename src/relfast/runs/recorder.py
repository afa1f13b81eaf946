"""Everything that a run writes as it goes: the log, pictures and saves. Only the first rank has one."""

import contextlib
import copy
import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from relfast.data.images import Images
from relfast.engine.step import Step
from relfast.models.sampler import Sampler
from relfast.recipes.config import Config
from relfast.runs import generator_file, notebook, pictures, tensor_file
from relfast.runs.advice import Adviser
from relfast.runs.checkpoints import Progress
from relfast.runs.folder import RunFolder
from relfast.runs.log import Line, Log, quick_score
from relfast.scores import nearest
from relfast.system import atomic

_GRID_PIXELS, _GRID_SEED = 2**22, 0
_SECONDS_BETWEEN_CURVES = 30


class Recorder:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        step: Step,
        images: Images,
        sampler: Callable[[int], Sampler],
        done: int,
        on_line: Callable[[Line], bool],
    ) -> None:
        """`on_line` is given each line, and says whether the run is to go on."""
        self._on_line, self.may_go_on = on_line, True
        self._slot = notebook.Slot() if notebook.is_running() else None
        self._config, self._folder, self._step, self._sampler = config, folder, step, sampler
        self.log, self._adviser = Log(folder.metrics, done), Adviser(config)
        self._curves_drawn, self._best, self._best_is_noise = time.monotonic(), math.inf, False
        self._grid_step = self._saved_step = -1
        # It may come from steps after the last save. A damaged one is replaced at the next score.
        with contextlib.suppress(FileNotFoundError, tensor_file.DamagedError):
            self._note_best(tensor_file.load_tensors(folder.best)[1])
        self._grid = min(64, _GRID_PIXELS // (config.size.width * config.size.height))
        self._names = list(images.classes)

        shown = min(self._grid, images.count)
        reals = torch.cat(list(images.batches(shown)))
        labels = images.labels[images.chosen(shown)].tolist() if self._names else []
        pictures.save(folder.reals, pictures.grid(reals, captions=self._captions(labels)))
        self._real_spacing = nearest.spacing(reals) if shown > 1 else 0.0

        self._board = None
        if config.tensorboard == "on":
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder.tensorboard), purge_step=done + 1)

    def _note_best(self, record: Line) -> None:
        is_scored = record.get("metric") == self._config.metric
        self._best = quick_score(record) if is_scored else math.inf
        self._best_is_noise = not is_scored or (record["step"] == 1 and not self._config.init_from)

    def _keep_as_best(self, done: int, score: Line) -> None:
        generator_file.save(self._folder.best, self._sampler(done), step=done, **score)
        self._note_best({"step": done, **score})

    def replace_noise(self, done: int) -> None:
        """Until a trained generator has been scored, the latest one is the best there is."""
        if self._best_is_noise and done > 1 and all(line["step"] == 1 for line in self.log.scored.recent):
            self._keep_as_best(done, {})

    def _captions(self, labels: list[int]) -> list[str]:
        return [pictures.class_caption(self._names, label) for label in labels]

    def _samples(self, done: int) -> tuple[Tensor, list[int]]:
        """From fixed noise. Classes take turns, so that a rare one is seen too."""
        sampler = self._sampler(done)
        if not self._names:
            return sampler.sample(self._grid, _GRID_SEED), []
        noise = sampler.noise(self._grid, _GRID_SEED)
        labels = torch.arange(self._grid, device=noise.device) * len(self._names) // self._grid
        return sampler.draw(noise, labels), labels.tolist()

    def write_line(self, progress: Progress, score: Line | None, stopped: bool = False) -> None:
        """`score` is None between scored steps, and empty where the run has no metric."""
        done = progress.step
        line = {
            "step": done,
            "images": done * self._step.batches.images_per_step,
            "train_seconds": round(progress.train_seconds, 3),
            "wall_seconds": round(progress.wall_seconds, 3),
            **self._step.history.summary(done, self._config.log_every),
            "skipped_updates": self._step.skipped_updates(done),
            **(score or {}),
            **({"stopped": True} if stopped else {}),
        }
        if score is not None and self._real_spacing > 1e-3:
            line["variety"] = nearest.spacing(self._samples(done)[0]) / self._real_spacing
        if score and quick_score(score) < self._best:
            self._keep_as_best(done, score)
        line = self.log.append(line)  # After the best, as a step whose line is missing is scored again.
        for advice in self._adviser.news(self.log):
            print(advice, flush=True)
        for name, value in line.items():
            if self._board and isinstance(value, float):
                self._board.add_scalar(name, value, done)
        self.may_go_on = self._on_line(dict(line))

    def draw_grid(self, done: int) -> None:
        if done == self._grid_step:
            return
        samples, labels = self._samples(done)
        grid = pictures.grid(samples, captions=self._captions(labels))
        pictures.save(self._folder.grid(done), grid)
        with atomic.replacing(self._folder.latest) as file:
            file.write(self._folder.grid(done).read_bytes())
        self._grid_step = done
        if self._slot:
            self._slot.show(grid)
        if self._board:
            self._board.add_image("samples", np.asarray(grid), done, dataformats="HWC")
            self._board.flush()

    def draw(self, done: int) -> None:
        self.draw_grid(done)
        self._draw_curves()

    def refresh_curves(self) -> None:
        if time.monotonic() - self._curves_drawn > _SECONDS_BETWEEN_CURVES:
            self._draw_curves()

    def _draw_curves(self) -> None:
        """They reach the step of the last grid, though the log's next line may be minutes away."""
        from relfast.runs.curves import save_curves  # matplotlib would delay the first step.

        shown, done = copy.deepcopy(self.log), self._grid_step
        if not shown.all.recent or shown.all.recent[-1]["step"] < done:
            shown.add({"step": done, **self._step.history.summary(done, self._config.log_every)})
        save_curves(self._folder.curves, {f"{self._config.loss}, preset {self._config.preset}": shown})
        self._curves_drawn = time.monotonic()

    def save(self, progress: Progress) -> None:
        atomic.sync(self._folder.metrics)  # A checkpoint must not outlive the lines that lead up to it.
        if progress.step != self._saved_step:
            self._folder.checkpoints.save(self._step.state(), progress)
            generator_file.save(self._folder.generator, self._sampler(progress.step), step=progress.step)
            self._saved_step = progress.step

    def close(self, progress: Progress) -> None:
        self.save(progress)
        self.replace_noise(progress.step)
        self.draw(progress.step)
        if self._board:
            self._board.close()
