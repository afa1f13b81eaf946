"""What every kind of `--data` gives."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from relfast.data.cache import Cache
from relfast.settings import Size

NOT_AN_IMAGE = "it is not in a format that is read"


class UnreadableError(Exception):
    """Why one image is skipped."""


class Item(NamedTuple):
    pixels: np.ndarray  # H×W×C uint8, at the size that was asked for.
    size: Size  # The original's, upright.
    digest: bytes  # Of the original, so that it does not change with a library's version.
    plain: bool = False  # Whether another decoder may be given the file as it is.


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
    notes: Sequence[str] = ()  # On what was passed over.
    is_files = False  # Whether these are image files that can be read in any order.

    @abstractmethod
    def labels(self, indices: Sequence[int]) -> Sequence[int | str]:
        """These images' classes, or a UserError."""

    def ready(self, size: Size, channels: int) -> tuple[np.ndarray, str] | None:
        """All the pixels and their fingerprint, if they need no cache."""
        return None

    def read(self, index: int, size: Size, channels: int) -> Item:
        """One image of a source that is not ready."""
        raise NotImplementedError

    def reading_order(self) -> Sequence[int]:
        return range(self.count)

    def encoded(self, index: int) -> bytes:
        """The file behind a `plain` item."""
        raise NotImplementedError

    def describe(self, index: int) -> str:
        return f"image {index}"

    def claims_image(self, index: int) -> bool:
        """Whether the user would expect this to be one."""
        return True
