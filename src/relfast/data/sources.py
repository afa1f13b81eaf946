"""What `--data` can name."""

import contextlib
import hashlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relfast.data import arrays, demo
from relfast.data.fit import fit_all
from relfast.downloads import cache_folder, offline
from relfast.errors import UserError
from relfast.settings import Size


class Source(NamedTuple):
    name: str  # Finds the same images again from any folder.
    count: int  # type: ignore[assignment]
    size: Size
    channels: int
    images: Callable[[Size, int], np.ndarray]  # N×H×W×C uint8, at a size and number of channels.


def _from_array(name: str, images: np.ndarray) -> Source:
    count, height, width, channels = images.shape
    return Source(name, count, Size(width, height), 1 if channels < 3 else 3, partial(fit_all, images))


def _cifar10() -> np.ndarray:
    from torchvision.datasets import CIFAR10

    folder = cache_folder() / "datasets"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return CIFAR10(folder, download=not offline()).data
    except (RuntimeError, OSError) as error:
        cause = "RELFAST_OFFLINE is set" if offline() else f"the download failed ({error})"
        raise UserError(f"CIFAR-10 is not in {folder}, and {cause}") from None


def open_source(name: str) -> Source:
    if name == "demo":
        return Source(name, demo.COUNT, Size(32, 32), 3, lambda size, c: fit_all(demo.draw(size), size, c))
    if name == "cifar10":
        return _from_array(name, _cifar10())
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"--data {name}: no such file. Give demo, cifar10, or a .npy or .npz file")
    if path.is_dir() or path.suffix.lower() not in (".npy", ".npz"):
        raise UserError(f"--data {name} is not a .npy or .npz file")
    return _from_array(str(path.resolve()), arrays.read(path))


def fingerprint(images: np.ndarray) -> str:
    return hashlib.sha256(images.data).hexdigest()
