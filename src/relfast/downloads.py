"""Whether relfast may download anything, and where it keeps what it has."""

import os
from pathlib import Path


def offline() -> bool:
    return os.environ.get("RELFAST_OFFLINE", "0").lower() not in ("", "0", "false")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relfast"
