"""The saves that a run can continue from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from relfast.runs import tensor_file
from relfast.system import fields

_KEPT = 2


@dataclasses.dataclass
class Progress:
    step: int = 0
    train_seconds: float = 0.0
    wall_seconds: float = 0.0


class Save(NamedTuple):
    state: dict[str, Tensor]
    progress: Progress
    damaged: list[Path]  # Newer ones that were passed over.


def _is_step(name: str) -> bool:
    return name.isdecimal() and name == f"{int(name):07}"


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def newest_first(self) -> list[Path]:
        """Copies that someone keeps here under other names are neither read nor pruned."""
        found = [path for path in self.path.glob("*.safetensors") if _is_step(path.stem) and path.is_file()]
        return sorted(found, key=lambda path: int(path.stem), reverse=True)

    def save(self, state: Mapping[str, Tensor], progress: Progress) -> None:
        self.path.mkdir(exist_ok=True)
        tensor_file.save_tensors(
            self.path / f"{progress.step:07}.safetensors", state, **dataclasses.asdict(progress)
        )
        for old in self.newest_first()[_KEPT:]:
            old.unlink()

    def load(self) -> Save | None:
        """The newest one that is whole. This changes no file."""
        damaged: list[Path] = []
        for path in self.newest_first():
            try:
                state, record = tensor_file.load_tensors(path)
                return Save(
                    state, Progress(**{name: record[name] for name in fields.names(Progress)}), damaged
                )
            except (tensor_file.DamagedError, KeyError):
                damaged.append(path)
        if damaged:
            raise tensor_file.DamagedError(f"{damaged[0]} is damaged, and no earlier checkpoint is whole")
        return None
