"""What every kind of `--data` gives."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from relfast.data.cache import Cache
from relfast.data.images import Images
from relfast.data.rules import Rules
from relfast.system.size import Size

NOT_AN_IMAGE = "it is not in a format that is read"
WHITE_16 = 2**16 - 1


class UnreadableError(Exception):
    """Why one image is skipped."""


class Target(NamedTuple):
    """What an image is read as."""

    size: Size
    channels: int
    white: int = WHITE_16  # In the set's 16-bit files.


class Peak(NamedTuple):
    """What one 16-bit file tells of its set's white."""

    value: int  # White is no less than this.
    is_scaled: bool = False  # Whether it says, and bears out, that fewer bits were scaled up to 16.


class Labels(NamedTuple):
    classes: Sequence[int | str]  # One for each image.
    notes: Sequence[str] = ()


class Item(NamedTuple):
    pixels: np.ndarray  # H×W×C uint8, at the size that was asked for.
    size: Size  # The original's, upright.
    digest: bytes  # Of the original, so that it does not change with a library's version.
    plain: bool = False  # Whether another decoder may be given the file as it is.
    peak: Peak | None = None
    notes: tuple[str, ...] = ()  # What was done to it, in words that follow "3 images are".


def white_above(value: float) -> int:
    """The white of the fewest bits that cameras use and that hold this value."""
    return next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if value < 2**bits)


def fingerprint(digests: Iterable[bytes]) -> str:
    """Of a set, from those of its items."""
    whole = hashlib.sha256()
    for digest in digests:
        whole.update(digest)
    return whole.hexdigest()


class Source(ABC):
    name: str  # Finds the same images again from any folder.
    count: int  # Some may yet turn out to be unreadable.
    size: Size  # A typical image's.
    channels: int
    cache: Cache
    rules = Rules()
    fingerprint_suffix = b""  # Whatever decides the pixels, beside the items' digests.
    notes: Sequence[str] = ()  # On what was passed over, and how the values are read.
    is_files = False  # Whether these are image files that can be read in any order.
    is_dataset = False  # Whether it is asked for its images as they are needed.
    is_random = False  # Whether an image may differ each time that it is asked for.
    is_resizable = True  # Whether the images' size is incidental, as that of photos is.

    @abstractmethod
    def labels(self, indices: Sequence[int]) -> Labels:
        """These images' classes, or a UserError."""

    def ready(self, size: Size, channels: int) -> tuple[np.ndarray, str] | None:
        """All the pixels and their fingerprint, if they need no cache."""
        return None

    def streamed(self, size: Size, channels: int) -> Images:
        """Those of a Dataset."""
        raise NotImplementedError

    def read(self, index: int, target: Target) -> Item:
        """One image of a source that is not ready."""
        raise NotImplementedError

    def reader(self, index: int, target: Target) -> Callable[[], Item]:
        """Does the part of `read` that has to follow `reading_order`. Any thread may call the rest."""
        return partial(self.read, index, target)

    def reading_order(self) -> Sequence[int]:
        return range(self.count)

    def encoded(self, index: int) -> bytes:
        """The file behind a `plain` item."""
        raise NotImplementedError

    def name_of(self, index: int) -> str:
        return f"image {index}"

    def describe(self, index: int) -> str:
        """Its name, as a message gives it."""
        return self.name_of(index)

    def claims_image(self, index: int) -> bool:
        """Whether the user would expect this to be one."""
        return True
