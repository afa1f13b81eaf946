"""A run's folder: what it holds, and who may write to it."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from relfast import settings
from relfast.config import Config
from relfast.errors import UserError
from relfast.runs import files, generator_file
from relfast.runs.checkpoints import Checkpoints, Save

_CONFIG, _LOCK = "config.json", ".lock"


class Record(NamedTuple):
    """What config.json holds."""

    config: Config
    fingerprint: str
    nearby_data: str | None  # The way from the folder to its data, for when both have moved.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics, self.tensorboard = path / "metrics.jsonl", path / "tensorboard"
        self.generator, self.best = path / generator_file.LATEST, path / generator_file.BEST
        self.samples, self.reals, self.curves = path / "samples", path / "reals.png", path / "curves.png"

    @classmethod
    def existing(cls, path: Path) -> tuple["RunFolder", Record]:
        """The run at this path, or the one that this file is in."""
        folder = cls(path.parent if path.is_file() else path)
        if not (folder.path / _CONFIG).exists() or not (record := folder.read()):
            raise UserError(f"{folder.path} is not a run's folder: it has no {_CONFIG}")
        return folder, record

    def grid(self, step: int) -> Path:
        return self.samples / f"{step:07}.png"

    @classmethod
    def create_under(cls, parent: Path, name: str) -> "RunFolder":
        """A new, empty folder. Runs that start together get different ones."""
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := parent / f"{name}-{number}").mkdir()
                break
        return cls(path)

    def read(self) -> Record | None:
        """None if a new run may start here."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file. Choose a new or empty folder")
        if not {entry.name for entry in self.path.iterdir()} - {_LOCK, _CONFIG + files.PARTIAL}:
            return None
        file = self.path / _CONFIG
        try:
            record = json.loads(file.read_bytes())
            files.check_version(record, file)
            values = {name: record[name] for name in settings.names(Config)}
            return Record(
                settings.from_json(Config, values), record["data_fingerprint"], record["data_nearby"]
            )
        except UserError as error:
            raise UserError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            if self.checkpoints.path.exists():
                raise UserError(f"{file} is missing or damaged, so this run cannot be continued") from None
            raise UserError(f"{self.path} holds something other than a run. Choose another folder") from None

    def write(self, config: Config, fingerprint: str) -> None:
        nearby = None
        with contextlib.suppress(ValueError):  # Windows has no way from one drive to another.
            nearby = os.path.relpath(config.data, self.path.resolve()) if os.path.isabs(config.data) else None
        record = {
            "format_version": files.FORMAT_VERSION,
            **settings.to_json(config),
            "data_fingerprint": fingerprint,
            "data_nearby": nearby,
            "versions": {name: version(name) for name in ("relfast", "torch", "numpy", "pillow")},
        }
        with files.replacing(self.path / _CONFIG) as file:
            file.write(json.dumps(record, indent=2).encode() + b"\n")
        self.samples.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees this lock when its process dies, so a crash never blocks the next run."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another run is training in {self.path}. Stop it, or choose a new --out"
            ) from None
        except OSError as error:
            raise files.cannot_write(self.path, error) from None
        with held:
            yield

    def last_save(self) -> Save | None:
        save = self.checkpoints.load()
        if not save and self.generator.exists():
            raise UserError(
                f"{self.checkpoints.path} is missing or empty, and a new start would overwrite the generator"
            )
        return save
