"""Reads `.npy` and `.npz` files of images, in the layouts and ranges that people save them in."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np
import psutil

from relfast.errors import UserError

_CHANNELS = (1, 2, 3, 4)
_SMALLEST_SIDE = 5  # Any shorter axis could be the channels.
_ROUNDING = 1e-3
_VALUES_PER_CHUNK = 2**24


def _load(path: Path) -> np.ndarray:
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            unpacked = sum(member.file_size for member in stored.zip.infolist())
            if unpacked > psutil.virtual_memory().total:
                raise MemoryError
            names = ["images"] if "images" in stored else stored.files
            arrays = [np.asarray(stored[name]) for name in names] if len(names) == 1 else []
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
        raise UserError(f"{path} has no array named 'images'. It has: {', '.join(names) or 'nothing'}")
    return arrays[0]


def _channels_last(array: np.ndarray, path: Path) -> np.ndarray:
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


def _black_and_white(array: np.ndarray, path: Path) -> tuple[float, float]:
    if array.dtype.kind not in "buif":
        raise UserError(f"{path} holds {array.dtype}, not numbers")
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


def read(path: Path) -> np.ndarray:
    """The file's images as N×H×W×C uint8."""
    array = _channels_last(_load(path), path)
    black, white = _black_and_white(array, path)
    if array.dtype == np.uint8 and white == 255:
        return array
    images = np.empty(array.shape, np.uint8)
    chunk = max(1, _VALUES_PER_CHUNK // array[0].size)
    for start in range(0, len(array), chunk):
        levels = (array[start : start + chunk].astype(np.float32) - black) * (255 / (white - black))
        images[start : start + chunk] = levels.round().clip(0, 255)
    return images
