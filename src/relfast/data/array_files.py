"""A folder or an archive with one `.npy` file for each image."""

import io
import tokenize
from collections import defaultdict
from typing import IO

import numpy as np

from relfast.data import arrays, heic, image_file, levels
from relfast.data.containers import Container
from relfast.data.file_set import Files, suffix
from relfast.data.levels import Levels, Span
from relfast.data.source import Item, Target, UnreadableError
from relfast.system.progress import counted
from relfast.system.size import Size

_SUFFIX, _PICTURES = ".npy", image_file.SUFFIXES | heic.SUFFIXES
_MOST_PREVIEWS, _ARRAYS_FOR_A_PREVIEW = 20, 5


def are_in(container: Container) -> bool:
    """Arrays beside pictures are their depths or features, unless the pictures are only a few previews."""
    stems = {entry.name[: -len(_SUFFIX)] for entry in container.entries if suffix(entry.name) == _SUFFIX}
    pictures = sum(suffix(entry.name) in _PICTURES or entry.name in stems for entry in container.entries)
    are_previews = pictures <= _MOST_PREVIEWS and pictures * _ARRAYS_FOR_A_PREVIEW < len(stems)
    return are_previews and container.rules.reads_array_files


def _image(data: bytes) -> np.ndarray:
    """H×W×C."""
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError, MemoryError, tokenize.TokenError):
        raise UnreadableError("it is damaged, or is not an array of numbers") from None
    is_batch_of_one = array.ndim == 4 and len(array) == 1
    images = arrays.channels_last(array if is_batch_of_one else array[None])
    if images is None:
        raise UnreadableError(
            f"its shape is {list(array.shape)}, and one image is H×W×C, C×H×W or H×W. "
            "To train on a file of many images, give --data that single file"
        )
    if array.dtype.kind not in "buif" or not np.isfinite(array).all():
        raise UnreadableError("it holds NaN, infinity or something other than numbers")
    return images[0]


def _kind(image: np.ndarray) -> str:
    """Files of one kind share their black and white, so that a dark frame stays dark."""
    return "float32" if image.dtype.kind == "f" else image.dtype.name


def _whole(spans: list[Span]) -> Span:
    return Span(min(span.low for span in spans), max(span.high for span in spans))


class ArrayFiles(Files):
    def __init__(self, container: Container) -> None:
        super().__init__(container)
        found, with_alpha = self.cache.remembered("levels", self._find_levels)
        self._levels = {kind: Levels(*values) for kind, values in found.items()}
        self.notes = [
            *(note for each in self._levels.values() for note in each.notes()),
            *map(levels.alpha_note, with_alpha),
            *self.notes,
        ]

    def _find_levels(self) -> tuple[dict[str, Levels], list[int]]:
        """Each kind's levels, and the numbers of channels of the images that have alpha."""
        colours, alphas, with_alpha = defaultdict(list), defaultdict(list), set()
        for index in counted(self.reading_order(), self.count, "Finding black and white"):
            try:
                image = _image(self.encoded(index))
            except UnreadableError:
                continue  # Decoding reports it.
            colour, alpha = levels.spans(image)
            colours[_kind(image)].append(colour)
            if alpha:
                alphas[_kind(image)].append(alpha)
                with_alpha.add(image.shape[2])
        found = {
            kind: levels.from_spans(
                _whole(spans), _whole(alphas[kind]) if alphas[kind] else None, np.dtype(kind), self.name
            )
            for kind, spans in colours.items()
        }
        return found, sorted(with_alpha)

    def _may_be_image(self, name: str) -> bool:
        return suffix(name) == _SUFFIX

    def _bytes(self, stream: IO[bytes], length: int) -> bytes:
        image_file.check_length(length)
        return stream.read()

    def _header(self, data: bytes) -> tuple[Size, bool]:
        height, width, channels = _image(data).shape
        return Size(width, height), channels < 3

    def _decode(self, data: bytes, target: Target) -> Item:
        image = _image(data)
        with image_file.WORKING_MEMORY.taking(12 * image.size):
            return arrays.item(self._levels[_kind(image)].eight_bit(image), target)
