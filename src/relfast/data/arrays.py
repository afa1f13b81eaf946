"""Reads `.npy` and `.npz` files of images, in the layouts and ranges that people save them in."""

import hashlib
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil

from relfast.data import levels
from relfast.data.cache import Cache
from relfast.data.resize import fit, from_pixels
from relfast.data.rules import Rules
from relfast.data.source import Item, Labels, Source, Target, fingerprint
from relfast.system.errors import UserError
from relfast.system.size import Size

_CHANNELS = (1, 2, 3, 4)
_SMALLEST_SIDE = 5  # Any shorter axis could be the channels.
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


def channels_last(array: np.ndarray) -> np.ndarray | None:
    """N×H×W×C, or None if its shape is not that of images."""
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[3] not in _CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or min(array.shape[1:3]) < _SMALLEST_SIDE:
        return None
    return array


def _digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.data).digest()


def item(pixels: np.ndarray, target: Target) -> Item:
    """From one H×W×C uint8 image."""
    image = from_pixels(pixels)
    return Item(fit(image, target.size, target.channels), Size(*image.size), _digest(pixels))


def checked_labels(labels: np.ndarray, count: int, name: str) -> np.ndarray:
    """A whole number or a name for each image."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.dtype.kind in "fb" and np.isfinite(labels).all() and (labels == labels.astype(int)).all():
        labels = labels.astype(int)
    if labels.shape != (count,) or labels.dtype.kind not in "iuU":
        raise UserError(
            f"{name} has {count:,} images, and labels of {labels.dtype} with shape "
            f"{list(labels.shape)}. Each image needs one whole number or name"
        )
    return labels


class Array(Source):
    """`labels` gives each image's class. It is called only for a run that needs them."""

    is_resizable = False

    def __init__(
        self, name: str, array: np.ndarray, labels: Callable[[], np.ndarray], cache: Cache, rules: Rules
    ) -> None:
        self.name, self.cache, self.rules, self._labels = name, cache, rules, labels
        if array.size == 0:
            raise UserError(f"{name} holds no images: its shape is {list(array.shape)}")
        if (images := channels_last(array)) is None:
            raise UserError(f"{name} has shape {list(array.shape)}. Images must be N×H×W×C, N×C×H×W or N×H×W")
        self._array = images
        self._levels = levels.Levels(
            *cache.remembered("levels", lambda: levels.of_array(images, name, rules.reads_tones))
        )
        self.count, height, width, channels = images.shape
        self.size, self.channels = Size(width, height), 1 if channels < 3 else 3
        self.notes = self._levels.notes()
        if levels.has_alpha(images):
            self.notes.append(levels.alpha_note(channels))

    def read(self, index: int, target: Target) -> Item:
        return item(self._levels.eight_bit(self._array[index]), target)

    def ready(self, size: Size, channels: int) -> tuple[np.ndarray, str] | None:
        array = self._array
        as_wanted = array.shape[1:] == (size.height, size.width, channels) and channels < 4
        # A large file is better read through a cache than converted in memory.
        as_it_is = array.dtype == np.uint8 and self._levels.white == 255 and array.flags.c_contiguous
        if not as_wanted or not (as_it_is or array.size <= _VALUES_IN_MEMORY):
            return None
        pixels = array if as_it_is else self._levels.eight_bit(array)
        return pixels, self.cache.remembered("fingerprint", lambda: fingerprint(map(_digest, pixels)))

    def labels(self, indices: Sequence[int]) -> Labels:
        return Labels(checked_labels(self._labels(), self.count, self.name)[indices].tolist())
