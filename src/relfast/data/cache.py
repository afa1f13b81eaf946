"""What has been worked out about one source, kept until its files change."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from relfast.data import heic
from relfast.system.atomic import PARTIAL, replacing
from relfast.system.downloads import cache_folder, own_folder

_FORMAT = 2  # Raised when what is stored changes its form.


def digest(value: object) -> str:
    """A file name that stands for this value."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Changes whenever the file does. The last also notices a copy that has kept its date."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Cache:
    def __init__(self, source: str, state: object, writable: bool, version: int) -> None:
        """`state` is anything whose text changes when the source does. `version` is that of the rules."""
        self.folder = cache_folder() / "images" / digest(source)
        self._prefix = digest((_FORMAT, state, heic.is_installed()))  # That decides which files are read.
        self.writable, self._version = writable, version

    def path(self, name: str) -> Path:
        return self.folder / f"{self._prefix}-v{self._version}-{name}"

    def _stale(self) -> list[Path]:
        return [path for path in self.folder.glob("*-*") if not path.name.startswith(self._prefix)]

    def room(self, path: Path) -> int:
        """The bytes that this file could take: those that are free, and those that writing it would free."""
        existing = next(folder for folder in path.absolute().parents if folder.exists())
        room = shutil.disk_usage(existing).free
        for replaced in {*self._stale(), path.with_name(path.name + PARTIAL)}:
            with contextlib.suppress(OSError):
                room += replaced.stat().st_size
        return room

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Lets one process do the work while the others wait for it."""
        with FileLock(own_folder(self.folder) / ".lock"):
            for stale in self._stale():
                with contextlib.suppress(OSError):  # Windows keeps a file that another run has open.
                    stale.unlink()
            yield

    def _stored(self, name: str, is_whole: Callable[[Any], bool]) -> Any:
        with contextlib.suppress(OSError, ValueError):
            value = json.loads(self.path(f"{name}.json").read_bytes())
            return value if is_whole(value) else None

    def remembered(
        self, name: str, work: Callable[[], Any], is_whole: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        """What `work` gives, as JSON has it."""
        if (value := self._stored(name, is_whole)) is not None:
            return value
        if not self.writable:
            return json.loads(json.dumps(work()))
        with self._writing():
            if (value := self._stored(name, is_whole)) is not None:
                return value
            text = json.dumps(work())
            with replacing(self.path(f"{name}.json")) as file:
                file.write(text.encode())
        return json.loads(text)
