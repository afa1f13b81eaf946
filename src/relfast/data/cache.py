"""What has been worked out about one source, kept until its files change."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from relfast.downloads import cache_folder, own_folder
from relfast.runs.files import replacing

_VERSION = 1  # Raised when the same files would give other pixels.


def digest(value: object) -> str:
    """A file name that stands for this value."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Changes whenever the file does. The last also notices a copy that has kept its date."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Cache:
    def __init__(self, source: str, state: object, writable: bool) -> None:
        """`state` is anything whose text changes when the source does."""
        self.folder = cache_folder() / "images" / digest(source)
        self._prefix, self.writable = digest((_VERSION, state)), writable

    def path(self, name: str) -> Path:
        return self.folder / f"{self._prefix}-{name}"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Lets one process do the work while the others wait for it."""
        with FileLock(own_folder(self.folder) / ".lock"):
            for stale in self.folder.glob("*-*"):
                if not stale.name.startswith(self._prefix):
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
