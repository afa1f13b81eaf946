"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from relfast.recipes.config import Config
from relfast.runs import notebook
from relfast.system.progress import SECONDS_BETWEEN_LINES

_SECONDS_BEFORE_ESTIMATE, _SECONDS_IN_A_NOTEBOOK = 2, 0.5
_LONG_RUN = 3600


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
    )


def how_to_shorten(config: Config, seconds_left: float, is_new: bool) -> str | None:
    """For a run of hours, unless its time was asked for."""
    if seconds_left < _LONG_RUN or config.max_seconds:
        return None
    if not is_new:
        return "That is a long time. Ctrl-C stops the run with a save."
    return "That is a long time. For a run of 20 minutes, start a new one with --max-seconds 1200."


class Display:
    def __init__(self, config: Config, images_per_step: int, step: int, seconds: float) -> None:
        """`step` and `seconds` are what the run has behind it."""
        self._config, self._images_per_step = config, images_per_step
        self._start = step, seconds
        self._last_score = ""
        self._estimated = False
        self._last_line = time.monotonic()
        console = Console()
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            expand=True,
        )
        self._task = self._bar.add_task("starting", total=1)
        self._slot = notebook.Slot() if notebook.is_running() else None
        self._interval = _SECONDS_IN_A_NOTEBOOK if self._slot else SECONDS_BETWEEN_LINES
        self._on_terminal = console.is_interactive and sys.stdout is not None

    def __enter__(self) -> "Display":
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    def update(self, step: int, seconds: float, score: float | None = None) -> None:
        elapsed = seconds - self._start[1]
        rate = (step - self._start[0]) / elapsed
        steps, limit = self._config.steps, self._config.max_seconds
        left = max(
            0, min((steps - step) / rate if steps else float("inf"), (limit or float("inf")) - seconds)
        )
        new_score = "" if score is None else f"  {self._config.metric} {score:.1f}"
        if new_score:
            self._last_score = f"{new_score} at step {step:,}"
        # The first steps are slow, and would give a wild estimate.
        settled = elapsed >= _SECONDS_BEFORE_ESTIMATE
        speed = f"  {rate * self._images_per_step:,.0f} images/s  {duration(left)} left" if settled else ""
        text = f"step {step:,}" + (f"/{steps:,}" if steps else "") + speed
        if settled and not self._estimated:
            self._estimated = True
            print(f"At this speed, the training will take {duration(left)} more.", flush=True)
            if advice := how_to_shorten(self._config, left, is_new=self._start[0] == 0):
                print(advice, flush=True)
        if self._on_terminal:
            self._bar.update(
                self._task, completed=seconds / (seconds + left), description=text + self._last_score
            )
        elif score is not None or time.monotonic() - self._last_line > self._interval:
            self._last_line = time.monotonic()
            if self._slot:
                self._slot.show(text + self._last_score)
            else:
                print(text + new_score, flush=True)
