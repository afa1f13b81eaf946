"""metrics.jsonl: one JSON object a line."""

import json
import math
from pathlib import Path
from typing import Any

from relfast.errors import UserError
from relfast.runs.files import replacing

Line = dict[str, Any]


def _encode(line: Line) -> bytes:
    # JSON has no NaN.
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
    return json.dumps(finite).encode() + b"\n"


def read(path: Path) -> list[Line]:
    """The whole lines. A last one that a crash cut short is left out."""
    try:
        return [json.loads(text) for text in path.read_bytes().split(b"\n")[:-1] if text.strip()]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


class Log:
    def __init__(self, path: Path, step: int) -> None:
        """Continue after `step`. Later lines are dropped, as those steps will be taken again."""
        self._path = path
        self.lines = [line for line in read(path) if line["step"] <= step] if path.exists() else []
        with replacing(path) as file:
            file.writelines(map(_encode, self.lines))

    def append(self, line: Line) -> None:
        self.lines.append(line)
        with self._path.open("ab") as file:
            file.write(_encode(line))

    @property
    def scored(self) -> list[Line]:
        return [line for line in self.lines if line.get("score") is not None]
