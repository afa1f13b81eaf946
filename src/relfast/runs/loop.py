"""Takes steps until a limit or a signal, and decides when to log, score, draw and save."""

import contextlib
import math
import time
from collections.abc import Callable

import torch

from relfast.engine.step import Step
from relfast.recipes.config import Config
from relfast.runs.checkpoints import Progress
from relfast.runs.display import Display
from relfast.runs.log import Line
from relfast.runs.picture_clock import PictureClock
from relfast.runs.recorder import Recorder
from relfast.runs.scoring import Scorer
from relfast.runs.signals import Interrupted, StopSignals
from relfast.system.errors import DivergedError

_SECONDS_BETWEEN_SAVES = 120
_STEPS_BETWEEN_AGREEMENTS = 8
_MOST_SKIPPED = 20  # Steps in a row with a skipped update.


class Loop:
    """Every rank runs this, and all make the same decisions."""

    def __init__(
        self,
        config: Config,
        step: Step,
        scorer: Scorer,
        recorder: Recorder | None,
        progress: Progress,
        started: float,
    ) -> None:
        """`started` is when this process began its work, by `time.monotonic`."""
        self._config, self._step, self._progress = config, step, progress
        self._scorer, self._recorder = scorer, recorder
        self._saved, self._overdue, self._signal = time.monotonic(), False, 0
        self._signals, self._is_called_off = StopSignals(), False
        lines = recorder.log.all.recent if recorder else ()
        self._last_line: Line = step.world.from_first(lambda: lines[-1] if lines else {})
        self._score = self._last_line.get("score")
        # A step is saved before it is scored, so its line has the later time.
        self._wall_origin = started - max(progress.wall_seconds, self._last_line.get("wall_seconds", 0))
        self._pictures, self._is_time_to_draw = PictureClock(progress.train_seconds), False

    def _at_limit(self) -> bool:
        config, progress = self._config, self._progress
        return progress.step >= (config.steps or math.inf) or progress.train_seconds >= (
            config.max_seconds or math.inf
        )

    def finished(self) -> bool:
        target = self._config.target_score
        return self._at_limit() or (target is not None and self._score is not None and self._score <= target)

    def _stamped(self) -> Progress:
        self._progress.wall_seconds = time.monotonic() - self._wall_origin
        return self._progress

    def _check_health(self, take_step: Callable[[int], None]) -> None:
        """Stop before a save can replace the last good one with a run that has diverged."""
        step, done = self._step, self._progress.step
        if not step.skipped():
            return
        # One bad batch is no reason to stop, so look ahead.
        with step.rehearsal():
            for number in range(done, done + _MOST_SKIPPED):
                take_step(number)
                if not step.skipped():
                    return
        raise DivergedError(
            f"training has diverged: from step {done:,} on, the gradients are not finite. "
            "The last save is untouched. Start a new run with lower learning rates"
        )

    def _is_checkpoint(self) -> bool:
        every = self._config.checkpoint_every
        return every is not None and self._progress.step % every == 0

    def _due(self) -> tuple[bool, bool, bool]:
        """Whether this step is to be logged, scored and saved."""
        config, done = self._config, self._progress.step
        scored = done == 1 or done % config.eval_every == 0 or self._at_limit()
        return scored or done % config.log_every == 0, scored, self._overdue or self._is_checkpoint()

    def _agree(self, seconds: float) -> None:
        """Clocks and signals differ from rank to rank."""
        overdue = time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES
        to_draw = self._recorder is not None and self._pictures.is_due(seconds)
        seconds, late, draws, received = self._step.world.most(seconds, overdue, to_draw, self._signals.first)
        self._progress.train_seconds, self._signal = seconds, int(received)
        self._overdue, self._is_time_to_draw = bool(late), bool(draws)

    def _train(self, take_step: Callable[[int], None], display: Display) -> None:
        """Take steps until there is something else to do."""
        progress, device = self._progress, self._step.device
        origin = time.perf_counter() - progress.train_seconds
        while True:
            try:
                take_step(progress.step)
            except Exception:
                # If it was getting the images that failed, the last step's state is still whole.
                if progress.step and not self._step.is_midway and not self._step.skipped():
                    self._save()
                raise
            progress.step += 1
            if self._step.world.size == 1 or progress.step % _STEPS_BETWEEN_AGREEMENTS == 0:
                self._agree(time.perf_counter() - origin)
                if device.type == "cpu" and not self._signal:  # A GPU is still behind the host here.
                    display.update(progress.step, progress.train_seconds)
            if self._signal or self._is_time_to_draw or any(self._due()):
                break
        torch.get_device_module(device).synchronize()
        self._agree(time.perf_counter() - origin)

    def _save(self) -> None:
        if self._recorder:
            self._recorder.save(self._stamped())
        self._saved, self._overdue = time.monotonic(), False

    def _unless_signalled(self, score: Callable[[], Line]) -> Line | None:
        """A score can take minutes, so a signal ends it. Ranks have to finish it together."""
        if self._step.world.size > 1:
            return score()
        with contextlib.suppress(Interrupted), self._signals.interruptible():
            return score() if self._signal == self._signals.first else None
        return None

    def _record(self) -> None:
        """Save, draw, score and log this step, as far as each is due."""
        done, recorder, last = self._progress.step, self._recorder, self._at_limit()
        logged, scored, saved = self._due()
        if saved or last:
            self._save()
        if recorder and (scored or self._is_checkpoint()):
            recorder.draw_grid(done)  # First, as a score can take minutes.
        score = self._unless_signalled(lambda: self._scorer.score(done, last)) if scored else None
        if scored and score is None:
            self._signal = self._signals.first
            return
        self._score = score["score"] if score else None
        if recorder and logged:
            recorder.write_line(self._stamped(), score)
        if recorder and saved:
            recorder.replace_noise(done)
        if recorder and recorder.may_go_on and not self.finished():
            if self._is_time_to_draw:
                start = time.monotonic()
                recorder.draw(done)
                self._pictures.note_drawn(self._progress.train_seconds, took=time.monotonic() - start)
            elif scored and done > 1:
                recorder.refresh_curves()
        self._is_time_to_draw = False
        # The other ranks wait here, where their time does not count as training.
        self._is_called_off = bool(*self._step.world.most(bool(recorder and not recorder.may_go_on)))

    def _record_or_save(self) -> None:
        try:
            self._record()
        except Exception:  # A score or a callback has failed, and the training so far is sound.
            self._save()
            raise

    def _stop(self) -> None:
        """Its line is for those who look at the stopped run, and continuing removes it."""
        self._save()
        done, scorer = self._progress.step, self._scorer
        score = self._unless_signalled(lambda: scorer.quick_score(done)) if scorer.is_quick else None
        if self._recorder:
            self._recorder.write_line(self._stamped(), score, stopped=True)

    def run(self, take_step: Callable[[int], None]) -> int | None:
        """Returns the signal that stopped the run, if one did."""
        progress = self._progress
        display = Display(
            self._config, self._step.batches.images_per_step, progress.step, progress.train_seconds
        )
        with self._signals, display:
            if progress.step and self._last_line.get("step") != progress.step:
                self._record_or_save()  # A save comes before its step's line, which may still be due.
            while not (self.finished() or self._signal or self._is_called_off):
                self._train(take_step, display)
                self._check_health(take_step)
                if not self._signal:
                    self._record_or_save()
                if not self._signal:
                    display.update(progress.step, progress.train_seconds, self._score)
            if self._signal:
                self._stop()
            if self._recorder:
                self._recorder.close(self._stamped())
        return self._signal or None
