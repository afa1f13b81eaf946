"""The images in a folder or an archive."""

import posixpath
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO

from relfast.data import classes, heic, image_file, label_list
from relfast.data.containers import READ_ERRORS, Container
from relfast.data.resize import as_stored
from relfast.data.source import Item, Labels, Source, Target, UnreadableError
from relfast.data.threads import Allowance
from relfast.system.errors import UserError
from relfast.system.size import Size

_SURVEYED = 64
_NEVER_IMAGES = {".txt", ".json", ".xml", ".xmp", ".csv", ".md", ".caption", ".aae", ".thm", ".npy", ".npz"}
_PICTURES = image_file.SUFFIXES | heic.SUFFIXES | image_file.UNREAD_SUFFIXES
_REASONS = _NO_DECODER, _UNREAD, _BESIDE_ARRAYS, _NOT_IMAGES = (
    f"not read, as HEIC needs the extra `heic` (run: {heic.REMEDY})",
    "not read, so convert them to JPEG or PNG",
    "left out, as most of the files are arrays",
    "not images",
)
_FILE_MEMORY = Allowance(image_file.MOST_BYTES)


def suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def tally(names: Iterable[str]) -> str:
    counts = Counter(suffix(name) or "without a suffix" for name in names)
    rest = ", and more" if len(counts) > 8 else ""
    return ", ".join(f"{count:,} {ascii(kind)[1:-1]}" for kind, count in counts.most_common(8)) + rest


class Files(Source):
    """A file's content decides whether it is an image, as downloads often have the wrong suffix or none."""

    def __init__(self, container: Container) -> None:
        self._container, self.cache, self.is_files = container, container.cache, container.any_order
        self.name, self.rules = str(container.path), container.rules
        # The same files give other pixels under other rules.
        self.fingerprint_suffix = b"tones" if self.rules.reads_tones else b""
        self._unread = image_file.UNREAD_SUFFIXES
        if not (self.rules.reads_heic and heic.is_installed()):
            self._unread |= heic.SUFFIXES
        self._entries = [entry for entry in container.entries if self._may_be_image(entry.name)]
        self.count = len(self._entries)

        others = defaultdict(list)
        for entry in container.entries:
            if not self._may_be_image(entry.name) and not label_list.is_list(entry.name):
                others[self._why_passed_over(entry.name)].append(entry.name)
        self.notes = [f"{why}: {tally(others[why])}" for why in _REASONS if why in others] + container.notes
        with image_file.quietly():
            width, height, self.channels = self.cache.remembered("survey", self._survey)
        self.size = Size(width, height)

    def _may_be_image(self, name: str) -> bool:
        return suffix(name) not in self._unread and suffix(name) not in _NEVER_IMAGES

    def _why_passed_over(self, name: str) -> str:
        if suffix(name) not in self._unread:
            return _BESIDE_ARRAYS if suffix(name) in _PICTURES else _NOT_IMAGES
        return _NO_DECODER if suffix(name) in heic.SUFFIXES and self.rules.reads_heic else _UNREAD

    def _bytes(self, stream: IO[bytes], length: int) -> bytes:
        return image_file.read_bytes(stream, length, self.rules)

    def _header(self, data: bytes) -> tuple[Size, bool]:
        """The upright size, and whether the image is grey."""
        with image_file.opened(data, self.rules) as image:
            return as_stored(image, image.size), image_file.is_grey(image)

    def _decode(self, data: bytes, target: Target) -> Item:
        return image_file.decode(data, target, self.rules)

    def _headers(self, indices: Iterable[int], problems: list[str]) -> Iterator[tuple[Size, bool]]:
        for index in indices:
            try:
                yield self._header(self.encoded(index))
            except UnreadableError as error:
                problems.append(f"{self.describe(index)}: {error}")

    def _survey(self) -> tuple[int, int, int]:
        """The middle image's short side and shape, and whether any image has colour."""
        problems: list[str] = []
        step, order = max(1, self.count // _SURVEYED), self.reading_order()
        found = list(self._headers((index for index in order if index % step == 0), problems))
        grey = all(is_grey for _, is_grey in found)
        for size, is_grey in self._headers((index for index in order if index % step and grey), problems):
            found.append((size, is_grey))
            if not (grey := is_grey):
                break
        if not found:
            raise self.empty(problems)
        sizes = [size for size, _ in found]
        short, shape = statistics.median_low(map(min, sizes)), statistics.median_low(w / h for w, h in sizes)
        # Among mixed shapes, a square crops the fewest badly.
        if sum(abs(w / h / shape - 1) < 0.15 for w, h in sizes) < 0.8 * len(sizes):
            shape = 1
        return round(short * max(shape, 1)), round(short / min(shape, 1)), 1 if grey else 3

    def empty(self, problems: Sequence[str]) -> UserError:
        if not self._container.entries and not self.notes:
            return UserError(f"{self.name} is empty, or holds only hidden files and runs' folders")
        causes = "; ".join([*self.notes[:3], *problems[:2]])
        holds = tally(entry.name for entry in self._container.entries) or "no files"
        message = f"{self.name} has no images that can be read. It holds {holds} ({causes})"
        if any(suffix(entry.name) == ".npz" for entry in self._container.entries):
            message += (
                ". Give --data a single .npz file that holds all the images, or save each as a .npy file"
            )
        return UserError(message)

    def reading_order(self) -> Sequence[int]:
        return sorted(range(self.count), key=lambda index: self._entries[index].place)

    def encoded(self, index: int) -> bytes:
        try:
            with self._container.open(self._entries[index]) as stream:
                return self._bytes(stream, self._entries[index].length)
        except READ_ERRORS as error:
            cause = "it needs a password" if "encrypted" in str(error) else getattr(error, "strerror", None)
            raise UnreadableError(cause or str(error) or "it is cut short") from None

    def read(self, index: int, target: Target) -> Item:
        with _FILE_MEMORY.taking(self._entries[index].length):
            return self._decode(self.encoded(index), target)

    def reader(self, index: int, target: Target) -> Callable[[], Item]:
        if self._container.any_order:
            return super().reader(index, target)
        return partial(self._decode, self.encoded(index), target)

    def name_of(self, index: int) -> str:
        return self._entries[index].name

    def describe(self, index: int) -> str:
        return repr(self.name_of(index))

    def claims_image(self, index: int) -> bool:
        return suffix(self.name_of(index)) in _PICTURES

    def labels(self, indices: Sequence[int]) -> Labels:
        return classes.of_files(self._container, [self._entries[index].name for index in indices])
