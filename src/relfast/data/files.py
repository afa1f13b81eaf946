"""The images in a folder or an archive."""

import json
import posixpath
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from relfast.data import decode
from relfast.data.containers import READ_ERRORS, Container
from relfast.data.fit import as_stored
from relfast.data.source import Item, Source, UnreadableError
from relfast.errors import UserError
from relfast.settings import Size

_LABELS = "dataset.json"
_SURVEYED = 64
_NEVER_IMAGES = {".txt", ".json", ".xml", ".xmp", ".csv", ".md", ".caption", ".aae", ".thm", ".npy", ".npz"}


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
        self.name = str(container.path)
        passed_over = decode.UNREAD_SUFFIXES | _NEVER_IMAGES
        self._entries = [entry for entry in container.entries if suffix(entry.name) not in passed_over]
        self.count = len(self._entries)

        def having(suffixes: Iterable[str]) -> str:
            return tally(
                e.name for e in container.entries if suffix(e.name) in suffixes and e.name != _LABELS
            )

        unread, other = having(decode.UNREAD_SUFFIXES), having(_NEVER_IMAGES)
        self.notes = [
            *([f"not read, so convert them to JPEG or PNG: {unread}"] if unread else []),
            *([f"not images: {other}"] if other else []),
            *container.notes,
        ]
        width, height, self.channels = self.cache.remembered("survey", self._survey)
        self.size = Size(width, height)

    def _headers(self, indices: Iterable[int], problems: list[str]) -> Iterator[tuple[Size, bool]]:
        for index in indices:
            try:
                with decode.opened(self.encoded(index)) as image:
                    yield as_stored(image, image.size), decode.is_grey(image)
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
            return UserError(f"{self.name} is empty")
        causes = "; ".join([*self.notes[:3], *problems[:2]])
        holds = tally(entry.name for entry in self._container.entries) or "no files"
        return UserError(f"{self.name} has no images that can be read. It holds {holds} ({causes})")

    def reading_order(self) -> Sequence[int]:
        return sorted(range(self.count), key=lambda index: self._entries[index].place)

    def encoded(self, index: int) -> bytes:
        try:
            with self._container.open(self._entries[index]) as stream:
                return decode.read_bytes(stream, self._entries[index].length)
        except READ_ERRORS as error:
            cause = "it needs a password" if "encrypted" in str(error) else getattr(error, "strerror", None)
            raise UnreadableError(cause or str(error) or "it is cut short") from None

    def read(self, index: int, size: Size, channels: int) -> Item:
        return decode.decode(self.encoded(index), size, channels)

    def describe(self, index: int) -> str:
        return repr(self._entries[index].name)

    def claims_image(self, index: int) -> bool:
        return suffix(self._entries[index].name) in decode.SUFFIXES

    def labels(self, indices: Sequence[int]) -> Sequence[int | str]:
        names = [self._entries[index].name for index in indices]
        listed = self._listed_labels()
        # An archive often wraps everything in one folder.
        depth = len(PurePosixPath(posixpath.commonpath([posixpath.dirname(name) for name in names])).parts)
        labels = listed or {name: name.split("/")[depth] for name in names if name.count("/") > depth}
        for name in names:
            if name not in labels:
                where = f"is not in its {_LABELS}" if listed else "is not in a class's sub-folder"
                raise UserError(
                    f"--conditional needs a class for each image, and {name!r} in {self.name} {where}"
                )
        return [labels[name] for name in names]

    def _listed_labels(self) -> dict[str, int | str]:
        """From a StyleGAN data set's list of [file, class]."""
        lists = [entry for entry in self._container.entries if posixpath.basename(entry.name) == _LABELS]
        if len(lists) != 1:
            return {}
        try:
            with self._container.open(lists[0]) as stream:
                pairs = json.loads(stream.read(decode.MOST_BYTES))["labels"] or []
            folder = posixpath.dirname(lists[0].name)
            labels = {posixpath.join(folder, name.replace("\\", "/")): label for name, label in pairs}
            if {type(label) for label in labels.values()} in (set(), {int}, {str}):
                return labels
        except (*READ_ERRORS, ValueError, KeyError, TypeError, AttributeError):
            pass
        raise UserError(f'{lists[0].name} in {self.name} must hold {{"labels": [[file, class], ...]}}')
