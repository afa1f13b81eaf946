"""A run's folder: what it holds, and who may write to it."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from relfast import settings
from relfast.config import Config
from relfast.errors import UserError
from relfast.runs import files, generator_file

_CONFIG, _LOCK = "config.json", ".lock"


@dataclasses.dataclass
class Progress:
    step: int = 0
    train_seconds: float = 0.0
    wall_seconds: float = 0.0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.generator, self.best = path / generator_file.LATEST, path / generator_file.BEST
        self.samples, self.reals, self.curves = path / "samples", path / "reals.png", path / "curves.png"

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

    def read(self) -> tuple[Config, str] | None:
        """The run's settings and its data's fingerprint, or None if a new run may start here."""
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
            return settings.from_json(Config, values), record["data_fingerprint"]
        except UserError as error:
            raise UserError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            if self.checkpoint.exists():
                raise UserError(f"{file} is missing or damaged, so this run cannot be continued") from None
            raise UserError(
                f"--out {self.path} holds something other than a run. Choose a new folder"
            ) from None

    def write(self, config: Config, fingerprint: str) -> None:
        record = {
            "format_version": files.FORMAT_VERSION,
            **settings.to_json(config),
            "data_fingerprint": fingerprint,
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
        with held:
            yield

    def save_checkpoint(self, state: Mapping[str, Tensor], progress: Progress) -> None:
        files.save_tensors(self.checkpoint, state, **dataclasses.asdict(progress))

    def load_checkpoint(self, like: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Progress] | None:
        if not self.checkpoint.exists():
            if self.generator.exists():
                raise UserError(
                    f"{self.checkpoint} is missing, and starting again would overwrite the generator"
                )
            return None
        state, record = files.load_tensors(self.checkpoint)
        if {name: x.shape for name, x in state.items()} != {name: x.shape for name, x in like.items()}:
            raise UserError(f"{self.checkpoint} does not fit the networks in {_CONFIG}")
        return state, Progress(**{name: record[name] for name in settings.names(Progress)})
