"""From a source to its images at a run's size, with a report on what became of them."""

import dataclasses
import hashlib
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from relfast.data.classes import numbered
from relfast.data.decoding import Index, cache_name, decode_all, pixels_path
from relfast.data.file_set import tally
from relfast.data.image_file import quietly
from relfast.data.images import Images
from relfast.data.source import NOT_AN_IMAGE, Source, Target, UnreadableError
from relfast.system.errors import UserError
from relfast.system.size import MOST_CLASSES, Size

_MOST_LISTED = 10


def _mapped(path: Path | str, shape: tuple[int, ...], offset: int = 0) -> Callable[[np.ndarray], np.ndarray]:
    file = open(path, "rb")  # noqa: SIM115 - It stays readable if another run clears the cache.

    def take(indices: np.ndarray) -> np.ndarray:
        # Mapped anew each time, so that the pages that were read do not pile up in this process.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            if hasattr(mapping, "madvise") and len(indices) < shape[0]:
                mapping.madvise(mmap.MADV_RANDOM)
            return np.ndarray(shape, np.uint8, mapping, offset)[indices]

    return take


def _sizes_line(index: Index, size: Size) -> str | None:
    widths, heights = np.array(index["widths"]), np.array(index["heights"])
    # By width as well as area, or portraits and landscapes from one camera would tie.
    smallest, largest = (Size(widths[i], heights[i]) for i in np.lexsort((widths, widths * heights))[[0, -1]])
    if smallest == largest == size:
        return None
    originals = smallest if smallest == largest else f"of mixed sizes, from {smallest} to {largest}"
    enlarged = ((widths < size.width) | (heights < size.height)).sum()
    line = f"the originals are {originals}; {enlarged:,} were enlarged"
    stretch = widths / heights / (size.width / size.height)
    cropped = 1 - np.minimum(stretch, 1 / stretch)
    mean, most = f"{cropped.mean():.0%}", f"{cropped.max():.0%}"
    if most == "0%":
        return line
    share = f"{most} of each" if mean == most else f"{mean} of an image on average, and up to {most}"
    return f"{line}; cropping removes {share}"


def _report(source: Source, index: Index, size: Size) -> Iterator[str]:
    if line := _sizes_line(index, size):
        yield line
    yield from index["notes"]
    yield from source.notes
    others = {i for i, why in index["skipped"] if why == NOT_AN_IMAGE and not source.claims_image(i)}
    if others:
        yield f"not images: {tally(source.describe(i)[1:-1] for i in sorted(others))}"
    skipped = [f"skipped {source.describe(i)}: {why}" for i, why in index["skipped"] if i not in others]
    yield from skipped


def shortened(report: Sequence[str]) -> list[str]:
    rest = [f"and {len(report) - _MOST_LISTED:,} more; --dry-run lists them all"]
    return [*report[:_MOST_LISTED], *rest] if len(report) > _MOST_LISTED + 1 else list(report)


def _labelled(images: Images, source: Source, kept: Sequence[int]) -> tuple[Images, list[str]]:
    found = source.labels(kept)
    names, places = numbered(found.classes, source.rules)
    if not 2 <= len(names) <= MOST_CLASSES:
        raise UserError(
            f"--conditional needs 2 to {MOST_CLASSES:,} classes, and {source.name} has {len(names):,}"
        )
    labels = np.array(places, np.int64)
    fingerprint = hashlib.sha256(images.fingerprint.encode() + labels.astype("<i8").tobytes()).hexdigest()
    classes = dict(zip(names, np.bincount(labels).tolist(), strict=True))

    listed = ", ".join(map(repr, names[:_MOST_LISTED])) + (", ..." if len(names) > _MOST_LISTED else "")
    report = [f"{len(names):,} classes: {listed}", *found.notes]
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.strip().casefold().lstrip("0"), name)) != name:
            report.append(f"{other!r} and {name!r} are taken as two classes")
            break
    return dataclasses.replace(images, labels=labels, classes=classes, fingerprint=fingerprint), report


def _decoded(source: Source, size: Size, channels: int, keep_pixels: bool) -> tuple[Images, Index]:
    name, shape = cache_name(size, channels), (size.height, size.width, channels)
    path = pixels_path(source, size, channels) if keep_pixels and source.cache.writable else None

    def is_whole(index: Index) -> bool:
        return not path or path.stat().st_size == len(index["kept"]) * np.prod(shape)

    index: Index = source.cache.remembered(name, lambda: decode_all(source, size, channels, path), is_whole)
    if not index["kept"]:
        first, why = index["skipped"][0]
        raise UserError(
            f"{source.name} has no images that can be read. The first is {source.describe(first)}: {why}"
        )
    kept, plain = np.array(index["kept"]), np.array(index["plain"]) & source.is_files
    sizes = np.array([index["widths"], index["heights"]]).T

    def again[T](row: int, read: Callable[[int], T]) -> T:
        try:
            return read(int(kept[row]))
        except UnreadableError as error:
            raise UserError(
                f"{source.describe(int(kept[row]))} in {source.name} can no longer be read: {error}"
            ) from None

    def decode(rows: np.ndarray) -> np.ndarray:
        target = Target(size, channels, index["white"])
        with quietly():
            return np.stack([again(row, lambda i: source.read(i, target).pixels) for row in rows])

    def original(row: int) -> tuple[bytes, Size] | None:
        return (again(row, source.encoded), Size(*sizes[row])) if plain[row] else None

    def name_of(row: int) -> str:
        return source.name_of(int(kept[row]))

    take = _mapped(path, (len(kept), *shape)) if path else decode
    return Images(len(kept), size, channels, index["fingerprint"], take, original, name_of), index


def prepare(
    source: Source, size: Size, channels: int, labelled: bool = False, keep_pixels: bool = True
) -> tuple[Images, list[str]]:
    """The images, and the report's lines. Without `keep_pixels`, files are decoded when they are taken."""
    report = list(source.notes)
    kept: Sequence[int] = range(source.count)
    if source.is_dataset:
        images = source.streamed(size, channels)
    elif ready := source.ready(size, channels):
        images = Images.of(*ready)
        if isinstance(pixels := ready[0], np.memmap) and pixels.filename:
            images = dataclasses.replace(images, take=_mapped(pixels.filename, pixels.shape, pixels.offset))
    else:
        images, index = _decoded(source, size, channels, keep_pixels or not source.is_files)
        kept, report = index["kept"], list(_report(source, index, size))
    if not labelled:
        return images, report
    images, on_classes = _labelled(images, source, kept)
    return images, [*on_classes, *report]
