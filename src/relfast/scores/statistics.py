"""A set's mean and covariance of features, in pytorch-fid's file format, and the cache of them."""

import contextlib
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from relfast.data import arrays
from relfast.data.cache import digest
from relfast.system.atomic import replacing
from relfast.system.downloads import cache_folder, own_folder
from relfast.system.errors import UserError

_VERSION = 1  # Raised when the same images would give other features.


class Gaussian(NamedTuple):
    mean: Tensor
    covariance: Tensor


def is_statistics(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"mu.npy", "sigma.npy"} <= set(archive.namelist())
    return False


def read(path: Path) -> Gaussian:
    mean, covariance = arrays.load(path, "mu"), arrays.load(path, "sigma")
    numbers = all(x.dtype.kind == "f" and np.isfinite(x).all() for x in (mean, covariance))
    if not numbers or mean.ndim != 1 or covariance.shape != mean.shape * 2:
        raise UserError(f"{path} must hold a finite vector 'mu' and its covariance matrix 'sigma'")
    return Gaussian(*(torch.from_numpy(x.astype(np.float64)) for x in (mean, covariance)))


def cache_path(*key: object) -> Path:
    return cache_folder() / "statistics" / f"{digest((_VERSION, key))}.npz"


def cached(path: Path) -> Gaussian | None:
    with contextlib.suppress(OSError, UserError):
        return read(path)
    return None


def keep(path: Path, gaussian: Gaussian) -> None:
    # A cache that cannot be written costs time, and is no reason to stop a run.
    with (
        contextlib.suppress(OSError, UserError),
        FileLock(own_folder(path.parent) / ".lock"),
        replacing(path) as file,
    ):
        np.savez(file, mu=gaussian.mean.cpu().numpy(), sigma=gaussian.covariance.cpu().numpy())
