"""Takes steps until a limit or a signal, and decides when to log, score and save."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import torch

from relfast.config import Config
from relfast.errors import DivergedError
from relfast.runs.checkpoints import Progress
from relfast.training.display import Display
from relfast.training.recorder import Recorder
from relfast.training.scoring import Scorer
from relfast.training.step import Step

_SECONDS_BETWEEN_SAVES = 120
_STEPS_BETWEEN_AGREEMENTS = 8
_MOST_SKIPPED = 20  # Steps in a row with a skipped update.


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM, so that no step or save is cut short. A second Ctrl-C is obeyed."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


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
        self._wall_origin = started - progress.wall_seconds
        self._saved, self._overdue, self._signal = time.monotonic(), False, 0
        lines = recorder.log.all.recent if recorder else ()
        self._score = step.world.from_first(lambda: lines[-1].get("score") if lines else None)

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

    def _due(self) -> tuple[bool, bool, bool]:
        """Whether this step is to be logged, scored and saved."""
        config, done = self._config, self._progress.step
        scored = done == 1 or done % config.eval_every == 0 or self._at_limit()
        asked = config.checkpoint_every is not None and done % config.checkpoint_every == 0
        return scored or done % config.log_every == 0, scored, self._overdue or asked

    def _agree(self, seconds: float, signals: list[int]) -> None:
        """Clocks and signals differ from rank to rank."""
        overdue = time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES
        seconds, late, received = self._step.world.most(seconds, overdue, signals[0] if signals else 0)
        self._progress.train_seconds, self._overdue, self._signal = seconds, bool(late), int(received)

    def _train(self, take_step: Callable[[int], None], display: Display, signals: list[int]) -> None:
        """Take steps until there is something else to do."""
        progress, device = self._progress, self._step.device
        origin = time.perf_counter() - progress.train_seconds
        while True:
            take_step(progress.step)
            progress.step += 1
            if self._step.world.size == 1 or progress.step % _STEPS_BETWEEN_AGREEMENTS == 0:
                self._agree(time.perf_counter() - origin, signals)
                if device.type == "cpu":  # A GPU is still behind the host here.
                    display.update(progress.step, progress.train_seconds)
            if self._signal or any(self._due()):
                break
        torch.get_device_module(device).synchronize()
        self._agree(time.perf_counter() - origin, signals)

    def _record(self) -> None:
        done, recorder = self._progress.step, self._recorder
        logged, scored, saved = self._due()
        score = self._scorer.score(done, self._at_limit()) if scored else None
        self._score = score["score"] if score else None
        if recorder and logged:
            recorder.write_line(self._stamped(), score)
        if recorder and not (self.finished() or self._signal):  # Those get the final save.
            if saved:
                recorder.save(self._stamped())
            elif scored:
                recorder.draw(done)
        if saved:
            self._saved, self._overdue = time.monotonic(), False

    def run(self, take_step: Callable[[int], None]) -> int | None:
        """Returns the signal that stopped the run, if one did."""
        progress = self._progress
        display = Display(self._config, self._step.images_per_step, progress.step, progress.train_seconds)
        with _stop_signals() as signals, display:
            while not (self.finished() or self._signal):
                self._train(take_step, display, signals)
                self._check_health(take_step)
                self._record()
                display.update(progress.step, progress.train_seconds, self._score)
            if self._recorder:
                self._recorder.save(self._stamped(), final=True)
        return None if self.finished() else self._signal
