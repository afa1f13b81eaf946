"""metrics.jsonl: one JSON object a line."""

import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from relfast.system import atomic

Line = dict[str, Any]
_MOST_KEPT, _RECENT = 1000, 20


def _lines(path: Path) -> Iterator[tuple[Line, int]]:
    """Each whole line, with where it ends. A crash may have cut the last one short, or left zeros."""
    with path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if text.endswith(b"\n") and isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line, file.tell()


def read(path: Path) -> Iterator[Line]:
    return (line for line, _ in _lines(path))


def quick_score(line: Line) -> float:
    """The score that compares with the run's others: a line with a full one keeps it apart."""
    return line["quick_score" if "quick_score" in line else "score"]


class Thinned:
    """Evenly spaced lines from the first to the last, however many there are."""

    def __init__(self) -> None:
        self._kept: list[Line] = []
        self._seen, self._stride = 0, 1
        self.recent: deque[Line] = deque(maxlen=_RECENT)

    def add(self, line: Line) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(line)
        if len(self._kept) > _MOST_KEPT:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._seen += 1
        self.recent.append(line)

    @property
    def lines(self) -> list[Line]:
        return (
            self._kept
            if not self._kept or self._kept[-1] is self.recent[-1]
            else [*self._kept, self.recent[-1]]
        )


class Summary:
    """What plots and advice need of a log, in bounded memory."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.all, self.scored = Thinned(), Thinned()
        self.best: Line | None = None
        for line in lines:
            self.add(line)

    def add(self, line: Line) -> None:
        self.all.add(line)
        if line.get("score") is not None:
            self.scored.add(line)
            if not self.best or quick_score(line) < quick_score(self.best):
                self.best = line


class Log(Summary):
    def __init__(self, path: Path, step: int) -> None:
        """Continue after `step`, with the log that the run would have if it had never stopped."""
        super().__init__()
        self._path, length = path, 0
        path.touch()
        for line, end in _lines(path):
            if line["step"] > step or line.get("stopped"):
                break
            self.add(line)
            length = end
        os.truncate(path, length)

    def append(self, line: Line) -> Line:
        """Returns the line as it was written."""
        # JSON has no NaN.
        line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        self.add(line)
        try:
            with self._path.open("ab") as file:
                file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            raise atomic.cannot_write(self._path, error) from None
        return line
