"""torchvision's MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100: their training sets."""

import contextlib
import gzip
import sys
import zlib
from pathlib import Path

import numpy as np
from filelock import FileLock

from relfast.system.downloads import cache_folder, offline, own_folder
from relfast.system.errors import UserError

Labelled = tuple[np.ndarray, np.ndarray]
# Each name's class in torchvision, and the folder that it fills.
SETS = {
    "mnist": ("MNIST", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
}
_IDX_IMAGES, _IDX_LABELS = "train-images?idx3-ubyte", "train-labels?idx1-ubyte"


def _idx_file(folder: Path, pattern: str) -> Path | None:
    return next((path for end in ("", ".gz") for path in folder.glob(pattern + end) if path.is_file()), None)


def _idx(folder: Path, pattern: str) -> np.ndarray:
    """torchvision's reader takes neither packed files nor another folder than its own."""
    if not (path := _idx_file(folder, pattern)):
        raise UserError(f"{folder} has no {pattern.replace('?', '-')}")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">u4", data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, IndexError):
        raise UserError(f"cannot read {path}: it is damaged or cut short") from None


def _through_torchvision(name: str, root: Path, download: bool) -> Labelled:
    from torchvision import datasets

    # It unpickles CIFAR's files only once their digests are the published ones.
    with contextlib.redirect_stdout(sys.stderr):
        dataset = getattr(datasets, SETS[name][0])(root, download=download)
    return np.asarray(dataset.data), np.asarray(dataset.targets)


def by_name(name: str, may_download: bool) -> Labelled:
    root, download = cache_folder() / "datasets", may_download and not offline()
    try:
        with FileLock(own_folder(root) / ".lock") if download else contextlib.nullcontext():
            return _through_torchvision(name, root, download)
    except (RuntimeError, OSError) as error:
        refusal = "RELFAST_OFFLINE is set" if offline() else "--dry-run downloads nothing"
        cause = f"the download failed ({error})" if download else refusal
        raise UserError(f"{name} is not in {root}, and {cause}. If you have it, give its folder") from None


def on_disk(folder: Path) -> tuple[Labelled, Path] | None:
    """The set in this folder, or in the one that torchvision would make under it, with its files' folder."""
    places = dict.fromkeys([folder, folder / "raw", *(folder / inner for _, inner in SETS.values())])
    cifars = {inner: name for name, (_, inner) in SETS.items() if name.startswith("cifar")}
    found = [p for p in places if _idx_file(p, _IDX_IMAGES) or (p.name in cifars and p.is_dir())]
    if len(found) > 1:
        raise UserError(f"{folder} holds several sets. Name one: {', '.join(map(str, found))}")
    if not found:
        return None
    (place,) = found
    if place.name not in cifars:
        return (_idx(place, _IDX_IMAGES), _idx(place, _IDX_LABELS)), place
    try:
        return _through_torchvision(cifars[place.name], place.parent, download=False), place
    except RuntimeError:
        raise UserError(f"the files in {place} are incomplete, or are not the published ones") from None
