"""Decodes a whole source once, on all cores."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypedDict

import numpy as np
from torch.utils.data import DataLoader, Dataset

from relfast import hardware
from relfast.data.source import Item, Source, UnreadableError, fingerprint
from relfast.errors import UserError
from relfast.progress import counted
from relfast.runs.files import replacing
from relfast.settings import Size

_MOST_PER_CHUNK = 128
_FEWEST_PIXELS_FOR_WORKERS = 2**22  # Starting them takes longer than less work than this.


class Index(TypedDict):
    """What decoding found. Each list but `skipped` has an entry for each image that was kept."""

    kept: list[int]
    widths: list[int]
    heights: list[int]
    plain: list[bool]
    skipped: list[tuple[int, str]]
    fingerprint: str


class _Chunks(Dataset):
    def __init__(self, source: Source, size: Size, channels: int, wanted: bool) -> None:
        self._source, self._size, self._channels, self._wanted = source, size, channels, wanted
        self.order = np.array(source.reading_order())
        self._length = max(1, min(_MOST_PER_CHUNK, size.batch * 8, source.count // (8 * hardware.cores())))

    def __len__(self) -> int:
        return -(-len(self.order) // self._length)

    def _read(self, index: int) -> tuple[Any, ...] | str:
        try:
            item = self._source.read(index, self._size, self._channels)
        except UnreadableError as error:
            return str(error)
        # Plain values cross between processes faster than arrays and classes.
        return item.pixels.tobytes() if self._wanted else b"", tuple(item.size), *item[2:]

    def __getitem__(self, number: int) -> list[tuple[int, tuple[Any, ...] | str]]:
        return [(i, self._read(i)) for i in self.order[number * self._length :][: self._length].tolist()]


def _items(source: Source, size: Size, channels: int, wanted: bool) -> Iterator[tuple[int, Any]]:
    work = source.count * max(source.size.width * source.size.height, size.width * size.height, 2**14)
    workers = min(hardware.cores(), source.count) if work > _FEWEST_PIXELS_FOR_WORKERS else 0
    with warnings.catch_warnings(action="ignore"):
        chunks = iter(
            DataLoader(_Chunks(source, size, channels, wanted), None, num_workers=workers, collate_fn=list)
        )
    try:
        for chunk in chunks:
            yield from chunk
    except RuntimeError as error:
        if "DataLoader worker" not in str(error):
            raise
        raise UserError(f"decoding {source.name} was killed, most likely for lack of memory") from None


def _close_gaps(file: IO[bytes], kept: Sequence[int], length: int) -> None:
    file.flush()
    with open(file.name, "rb", buffering=0) as reader:
        for row, index in enumerate(kept):
            if row != index:
                reader.seek(index * length)
                file.seek(row * length)
                file.write(reader.read(length))
    file.truncate(len(kept) * length)


def decode_all(source: Source, size: Size, channels: int, path: Path | None) -> Index:
    """Check every image, and write the pixels of the good ones to `path`, if it is given."""
    length = size.width * size.height * channels
    if path and source.count * length > (free := shutil.disk_usage(path.parent).free):
        raise UserError(
            f"the decoded images need {source.count * length / 1e9:,.1f} GB, and {path.parent} has "
            f"{free / 1e9:,.1f} GB. Lower --size, set XDG_CACHE_HOME to a larger disk, or use --loader dali"
        )
    found: dict[int, Item] = {}
    skipped = []
    with replacing(path) if path else contextlib.nullcontext() as file:
        for index, item in counted(_items(source, size, channels, bool(path)), source.count, "Reading"):
            if isinstance(item, str):
                skipped.append((index, item))
                continue
            found[index] = Item(None, *item[1:])  # type: ignore[arg-type]
            if file:
                if file.tell() != index * length:
                    file.seek(index * length, os.SEEK_SET)
                file.write(item[0])
        kept = sorted(found)
        if file:
            _close_gaps(file, kept, length)
    return Index(
        kept=kept,
        widths=[found[index].size[0] for index in kept],
        heights=[found[index].size[1] for index in kept],
        plain=[found[index].plain for index in kept],
        skipped=sorted(skipped),
        fingerprint=fingerprint(found[index].digest for index in kept),
    )
