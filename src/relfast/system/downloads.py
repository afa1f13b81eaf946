"""Whether relfast may download anything, and where it keeps what it has."""

import hashlib
import os
import sys
from pathlib import Path

from filelock import FileLock

from relfast.system.atomic import replacing
from relfast.system.errors import UserError

_TIMEOUT = 30  # Seconds of silence.


def offline() -> bool:
    return os.environ.get("RELFAST_OFFLINE", "0").lower() not in ("", "0", "false")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relfast"


def own_folder(path: Path) -> Path:
    """Make a folder in the cache, which other users cannot read: it holds copies of this one's images."""
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot make {path}: {error.strerror}. Set XDG_CACHE_HOME to another folder"
        ) from None
    return path


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetched(url: str, digest: str, length: int) -> Path:
    """The file in the cache, downloaded if it is not there whole."""
    from http.client import HTTPException
    from urllib.request import urlopen

    path = cache_folder() / "weights" / url.rpartition("/")[2]
    if path.exists() and sha256(path) == digest:
        return path
    if offline():
        raise UserError(f"{path.name} is not in {path.parent}, and RELFAST_OFFLINE is set")
    try:
        with urlopen(url, timeout=_TIMEOUT) as response:
            print(f"Downloading {path.name} ({length / 1e6:.0f} MB).", file=sys.stderr, flush=True)
            data = response.read(length + 1)
    except (OSError, HTTPException) as error:
        raise UserError(f"the download of {url} failed: {error}") from None
    if hashlib.sha256(data).hexdigest() != digest:
        raise UserError(
            f"the download of {url} {'was cut short' if len(data) < length else 'has the wrong digest'}"
        )
    with FileLock(own_folder(path.parent) / ".lock"), replacing(path) as file:
        file.write(data)
    return path
