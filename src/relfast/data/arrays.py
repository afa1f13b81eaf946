"""Reads `.npy` and `.npz` files of images, in the layouts and ranges that people save them in."""

import hashlib
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil

from relfast.data.cache import Cache
from relfast.data.fit import fit, from_pixels
from relfast.data.source import Item, Source, fingerprint
from relfast.errors import UserError
from relfast.settings import Size

_CHANNELS = (1, 2, 3, 4)
_SMALLEST_SIDE = 5  # Any shorter axis could be the channels.
_ROUNDING = 1e-3
_VALUES_IN_MEMORY = 2**28


def load(path: Path, name: str = "images") -> np.ndarray:
    """The array of this name in an .npz file. For "images", a file's only array will do."""
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            if name != "images":
                raise UserError(f"{path} has no array named {name!r}: only a .npz file can")
            return stored
        with stored:
            unpacked = sum(member.file_size for member in stored.zip.infolist())
            if unpacked > psutil.virtual_memory().total:
                raise MemoryError
            names = stored.files
            found = [name] if name in names else names if name == "images" and len(names) == 1 else []
            arrays = [np.asarray(stored[each]) for each in found]
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        # numpy's own message advises allowing pickles, which would run code from the file.
        pickled = "pickle" in str(error) or "objects" in str(error)
        cause = "it is not an array of numbers" if pickled else f"it is damaged or cut short ({error})"
        raise UserError(f"cannot read {path}: {cause}") from None
    except MemoryError:
        raise UserError(
            f"{path} unpacks to more than this machine's memory. Save it as a .npy file"
        ) from None
    if not arrays:
        raise UserError(f"{path} has no array named {name!r}. It has: {', '.join(names) or 'nothing'}")
    return arrays[0]


def _channels_last(array: np.ndarray, path: str) -> np.ndarray:
    shape = array.shape
    if array.size == 0:
        raise UserError(f"{path} holds no images: its shape is {list(shape)}")
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and shape[3] not in _CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or min(array.shape[1:3]) < _SMALLEST_SIDE:
        raise UserError(f"{path} has shape {list(shape)}. Images must be N×H×W×C, N×C×H×W or N×H×W")
    return array


def _black_and_white(array: np.ndarray, path: str) -> tuple[float, float]:
    if array.dtype.kind not in "buif":
        raise UserError(f"{path} holds {array.dtype}, not numbers")
    if array.dtype == np.uint8 and array[0].max() > 1:
        return 0, 255
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise UserError(f"{path} holds NaN or infinity")
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 0, 1
    floats = array.dtype.kind == "f"
    # A little below 0, or a little above 1, is more likely a resize's overshoot than another range.
    if floats and -1 - _ROUNDING <= low < -0.25 and high <= 1 + _ROUNDING:
        return -1, 1
    if low >= 0 and high <= 255 and (high > 32 or not floats):
        return 0, 255
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return 0, 65535
    raise UserError(
        f"{path} holds values from {low:g} to {high:g}, so black and white are unclear. "
        "Save it as uint8, or as floats in [0, 1] or [-1, 1]"
    )


def _digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.data).digest()


class Array(Source):
    """`labels` gives each image's class. It is called only for a run that needs them."""

    def __init__(self, name: str, array: np.ndarray, labels: Callable[[], np.ndarray], cache: Cache) -> None:
        self.name, self.cache, self._labels = name, cache, labels
        self._array = _channels_last(array, name)
        self._black, self._white = cache.remembered("range", lambda: _black_and_white(self._array, name))
        self.count, height, width, channels = self._array.shape
        self.size, self.channels = Size(width, height), 1 if channels < 3 else 3

    def _pixels(self, rows: int | slice) -> np.ndarray:
        values = self._array[rows]
        if values.dtype != np.uint8 or self._white != 255:
            levels = (values.astype(np.float32) - self._black) * (255 / (self._white - self._black))
            values = levels.round().clip(0, 255).astype(np.uint8)
        return np.ascontiguousarray(values)

    def read(self, index: int, size: Size, channels: int) -> Item:
        pixels = self._pixels(index)
        return Item(fit(from_pixels(pixels), size, channels), self.size, _digest(pixels))

    def ready(self, size: Size, channels: int) -> tuple[np.ndarray, str] | None:
        array = self._array
        as_wanted = array.shape[1:] == (size.height, size.width, channels) and channels < 4
        # A large file is better read through a cache than converted in memory.
        as_it_is = array.dtype == np.uint8 and self._white == 255 and array.flags.c_contiguous
        if not as_wanted or not (as_it_is or array.size <= _VALUES_IN_MEMORY):
            return None
        pixels = array if as_it_is else self._pixels(slice(None))
        return pixels, self.cache.remembered("fingerprint", lambda: fingerprint(map(_digest, pixels)))

    def labels(self, indices: Sequence[int]) -> Sequence[int | str]:
        labels = self._labels()
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(1)
        if labels.dtype.kind in "fb" and np.isfinite(labels).all() and (labels == labels.astype(int)).all():
            labels = labels.astype(int)
        if labels.shape != (self.count,) or labels.dtype.kind not in "iuU":
            raise UserError(
                f"{self.name} has {self.count:,} images, and labels of {labels.dtype} with shape "
                f"{list(labels.shape)}. Each image needs one whole number or name"
            )
        return labels[indices].tolist()
