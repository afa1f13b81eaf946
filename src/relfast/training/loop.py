"""Takes steps until a limit or a signal, and decides when to log, score and save."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

import torch

from relfast.config import Config
from relfast.errors import DivergedError
from relfast.runs.folder import Progress
from relfast.training.display import Display
from relfast.training.recorder import Recorder
from relfast.training.step import Step

_SECONDS_BETWEEN_SAVES = 120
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
    def __init__(
        self, config: Config, step: Step, recorder: Recorder, progress: Progress, started: float
    ) -> None:
        """`started` is when this process began its work, by `time.monotonic`."""
        self._config, self._step, self._recorder, self._progress = config, step, recorder, progress
        self._wall_origin = started - progress.wall_seconds
        self._saved = time.monotonic()

    def finished(self) -> bool:
        config, progress, lines = self._config, self._progress, self._recorder.log.lines
        score = lines[-1].get("score") if lines else None
        return (
            (config.steps is not None and progress.step >= config.steps)
            or (config.max_seconds is not None and progress.train_seconds >= config.max_seconds)
            or (config.target_score is not None and score is not None and score <= config.target_score)
        )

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
        scored = done == 1 or done % config.eval_every == 0 or self.finished()
        overdue = time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES
        asked = config.checkpoint_every is not None and done % config.checkpoint_every == 0
        return scored or done % config.log_every == 0, scored, overdue or asked

    def _train(self, take_step: Callable[[int], None], display: Display, signals: list[int]) -> None:
        """Take steps until there is something else to do."""
        progress, device = self._progress, self._step.device
        origin = time.perf_counter() - progress.train_seconds
        while True:
            take_step(progress.step)
            progress.step += 1
            progress.train_seconds = time.perf_counter() - origin
            if signals or any(self._due()):
                break
            if device.type == "cpu":  # A GPU is still behind the host here.
                display.update(progress.step, progress.train_seconds)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            progress.train_seconds = time.perf_counter() - origin

    def _record(self) -> float | None:
        """Returns the score, if one was due."""
        done, recorder = self._progress.step, self._recorder
        logged, scored, saved = self._due()
        score = recorder.score(done) if scored else {}
        if logged:
            recorder.write_line(self._stamped(), score)
        if not self.finished():  # A finished run gets the final save.
            if saved:
                recorder.save(self._stamped())
                self._saved = time.monotonic()
            elif scored:
                recorder.draw(done)
        return score.get("score")

    def run(self, take_step: Callable[[int], None]) -> int | None:
        """Returns the signal that stopped the run, if one did."""
        progress = self._progress
        display = Display(self._config, self._step.images_per_step, progress.step, progress.train_seconds)
        with _stop_signals() as signals, display:
            while not (self.finished() or signals):
                self._train(take_step, display, signals)
                self._check_health(take_step)
                score = self._record()
                display.update(progress.step, progress.train_seconds, score)
            self._recorder.save(self._stamped(), final=True)
        return None if self.finished() else signals[0]
