"""Decodes a whole source once, on all cores."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TypedDict

import numpy as np

from relfast.data.image_file import quietly
from relfast.data.source import WHITE_16, Item, Source, Target, UnreadableError, fingerprint, white_above
from relfast.data.threads import run_jobs
from relfast.system import hardware
from relfast.system.atomic import replacing
from relfast.system.errors import UserError
from relfast.system.progress import counted
from relfast.system.size import Size

# Each image takes some time in Python, where threads only hold each other up. So small ones get few.
_SIDE_FOR_A_THREAD = 48
_NEARLY_BLACK = 16
_SPARE_BYTES = 10**9  # For the run's own files.
_NO_PIXELS = np.empty(0, np.uint8)


class Index(TypedDict):
    """What decoding found. `kept` and the next three lists have an entry for each image that was kept."""

    kept: list[int]
    widths: list[int]
    heights: list[int]
    plain: list[bool]
    skipped: list[tuple[int, str]]
    white: int
    notes: list[str]
    fingerprint: str


def cache_name(size: Size, channels: int) -> str:
    return f"{size}x{channels}"


def pixels_path(source: Source, size: Size, channels: int) -> Path:
    return source.cache.path(f"{cache_name(size, channels)}.pixels")


def fits_on_disk(source: Source, size: Size, channels: int) -> bool:
    """Whether the cache holds these pixels, or has room for them."""
    path, needed = pixels_path(source, size, channels), source.count * size.width * size.height * channels
    return path.exists() or needed + _SPARE_BYTES <= source.cache.room(path)


def _decode_each(
    source: Source, target: Target, file: IO[bytes] | None
) -> tuple[dict[int, Item], list[tuple[int, str]], int]:
    """The good images without their pixels, why the others are skipped, and how many are nearly black."""
    found: dict[int, Item] = {}
    skipped, dark, writing = [], [], threading.Lock()

    def decode(index: int, read: Callable[[], Item]) -> None:
        try:
            item = read()
        except UnreadableError as error:
            skipped.append((index, str(error)))
            return
        found[index] = item._replace(pixels=_NO_PIXELS)
        # The first value settles it for most images.
        if item.pixels.item(0) <= _NEARLY_BLACK and item.pixels[..., :3].max() <= _NEARLY_BLACK:
            dark.append(index)
        if file:
            with writing:
                if (place := index * item.pixels.size) != file.tell():
                    file.seek(place)
                file.write(item.pixels.tobytes())

    def jobs() -> Iterator[Callable[[], None]]:
        for index in source.reading_order():
            try:
                yield partial(decode, index, source.reader(index, target))
            except UnreadableError as error:
                skipped.append((index, str(error)))

    pixels = max(source.size.width * source.size.height, target.size.width * target.size.height)
    threads = max(1, min(hardware.cores(), source.count, math.isqrt(pixels) // _SIDE_FOR_A_THREAD))
    with quietly(), contextlib.closing(run_jobs(jobs(), threads)) as counts:
        for _ in counted(counts, source.count, "Reading", length=int):
            pass
    return found, sorted(skipped), len(dark)


def _close_gaps(file: IO[bytes], kept: Sequence[int], length: int) -> None:
    file.flush()
    with open(file.name, "rb", buffering=0) as reader:
        for row, index in enumerate(kept):
            if row != index:
                reader.seek(index * length)
                file.seek(row * length)
                file.write(reader.read(length))
    file.truncate(len(kept) * length)


def _images(count: int) -> str:
    return "1 image is" if count == 1 else f"{count:,} images are"


def decode_all(source: Source, size: Size, channels: int, path: Path | None) -> Index:
    """Check every image, and write the pixels of the good ones to `path`, if it is given."""
    length = size.width * size.height * channels
    if path and source.count * length > (free := source.cache.room(path)):
        raise UserError(
            f"the decoded images need {source.count * length / 1e9:,.1f} GB, and {path.parent} has "
            f"{free / 1e9:,.1f} GB. Lower --size, set XDG_CACHE_HOME to a larger disk, or use --loader dali"
        )
    with replacing(path) if path else contextlib.nullcontext() as file:
        found, skipped, dark = _decode_each(source, Target(size, channels), file)
        # White is the whole set's, so that a dark frame stays dark. It is known only once all have been seen.
        peaks, white = [item.peak for item in found.values() if item.peak], WHITE_16
        if not all(peak.is_scaled for peak in peaks):
            white = white_above(max(peak.value for peak in peaks))
        if white != WHITE_16:
            found, skipped, dark = _decode_each(source, Target(size, channels, white), file)
        kept = sorted(found)
        if file:
            _close_gaps(file, kept, length)

    treated = Counter(note for item in found.values() for note in item.notes)
    notes = [f"{_images(count)} {note}" for note, count in sorted(treated.items())]
    if white != WHITE_16:
        notes.append(
            f"{_images(len(peaks))} stored in 16 bits and read as {white.bit_length()}-bit: "
            f"no value is above {white:,}, which is taken as white"
        )
    elif peaks:
        notes.append(f"{_images(len(peaks))} stored in 16 bits, with {white:,} taken as white")
    if dark > len(kept) / 4:
        notes.append(f"{_images(dark)} nearly black, with no level above {_NEARLY_BLACK} of 255")
    return Index(
        kept=kept,
        widths=[found[index].size[0] for index in kept],
        heights=[found[index].size[1] for index in kept],
        plain=[found[index].plain for index in kept],
        skipped=skipped,
        white=white,
        notes=notes,
        fingerprint=fingerprint([*(found[index].digest for index in kept), source.fingerprint_suffix]),
    )
