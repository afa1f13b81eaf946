"""A run's folder: what it holds, and who may write to it."""

import contextlib
import fnmatch
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from relfast.recipes.config import Config
from relfast.runs import config_file, generator_file
from relfast.runs.checkpoints import Checkpoints, Save
from relfast.runs.config_file import Record
from relfast.system import atomic
from relfast.system.errors import UserError

_LOCK = ".lock"
# A new run may start beside these: what file managers leave, and the log that its own output goes to.
_HARMLESS = (".*", "thumbs.db", "desktop.ini", "log", "log.txt", "*.log", "*.out", "*.err", "*.partial")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._config = path, path / config_file.NAME
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics, self.tensorboard = path / "metrics.jsonl", path / "tensorboard"
        self.generator, self.best = path / generator_file.LATEST, path / generator_file.BEST
        self.samples, self.reals, self.curves = path / "samples", path / "reals.png", path / "curves.png"
        self.latest = path / "latest.png"

    @classmethod
    def existing(cls, path: Path) -> tuple["RunFolder", Record]:
        """The run at this path, or the one that this file is in."""
        folder = cls(path.parent if path.is_file() else path)
        if not folder._config.exists() or not (record := folder.read()):
            raise UserError(f"{folder.path} is not a run's folder: it has no {config_file.NAME}")
        return folder, record

    def grid(self, step: int) -> Path:
        return self.samples / f"{step:07}.png"

    def grids(self) -> dict[int, Path]:
        """Those that have been drawn, in the order of their steps."""
        names = (path.name for path in self.samples.glob("*.png"))
        steps = sorted(int(name[:-4]) for name in names if re.fullmatch(r"[0-9]{7,}\.png", name))
        return {step: self.grid(step) for step in steps}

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
        has_trained = self.metrics.exists() or bool(self.checkpoints.newest_first())
        if self._config.is_file() and (has_trained or b"data_fingerprint" in self._config.read_bytes()):
            return config_file.read(self._config)
        if has_trained:
            raise UserError(f"{self._config} is missing, so this run cannot be continued")
        for entry in sorted(self.path.iterdir()):
            if not any(fnmatch.fnmatchcase(entry.name.lower(), pattern) for pattern in _HARMLESS):
                raise UserError(
                    f"{self.path} holds something other than a run, such as {entry.name}. "
                    "Choose another folder"
                )
        return None

    def write(self, config: Config, fingerprint: str) -> None:
        record = self.read()
        config_file.write(self._config, config, fingerprint, record.notes if record else {})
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
            raise atomic.cannot_write(self.path, error) from None
        with held:
            yield

    def last_save(self) -> Save | None:
        save = self.checkpoints.load()
        if not save and self.generator.exists():
            raise UserError(
                f"{self.checkpoints.path} is missing or empty, and a new start would overwrite the generator"
            )
        return save
