"""Collects the signals that end a run, so that no step or save is cut short."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# A closed terminal, and the warnings that batch schedulers send. nohup or the caller may have taken them.
_IF_FREE = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_MOST_CTRL_CS = 3  # For a step that hangs. Two come from one key press under launchers that pass signals on.


class Interrupted(BaseException):
    """A signal has cut short work that can be done again."""


class StopSignals:
    def __init__(self) -> None:
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}
        self._interruptible = False

    @property
    def first(self) -> int:
        """0 if none has come."""
        return self._received[0] if self._received else 0

    def _handle(self, number: int, _: object) -> None:
        self._received.append(number)
        if self._received.count(signal.SIGINT) >= _MOST_CTRL_CS:
            raise KeyboardInterrupt
        if self._interruptible:
            self._interruptible = False
            raise Interrupted

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside, a signal raises `Interrupted`."""
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            others = [getattr(signal, name) for name in _IF_FREE if hasattr(signal, name)]
            free = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
            for number in (signal.SIGINT, signal.SIGTERM, *free):
                if signal.getsignal(number) is not None:  # Python could not put another language's back.
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
