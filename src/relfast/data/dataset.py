"""A map-style Dataset, which is asked for its images as they are needed and never copied whole."""

import hashlib
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset

from relfast.data import arrays, image_file, levels
from relfast.data.images import Images
from relfast.data.resize import fit, from_pixels
from relfast.data.source import Labels, Source
from relfast.system import seeding
from relfast.system.errors import UserError
from relfast.system.progress import counted
from relfast.system.size import Size

_SURVEYED = 64
_MOST_REMEMBERED = 2**28  # Bytes. A set this small, whose images never change, is asked for each only once.
_OVERSHOOT = 0.25  # Of the range from black to white. Less than this is clipped.


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _is_grey(image: Image.Image | np.ndarray) -> bool:
    return image.shape[2] < 3 if isinstance(image, np.ndarray) else image_file.is_grey(image)


class Dataset(Source):
    """Its items are images, or tuples of an image and its class. It is only ever called from one thread."""

    is_dataset = True

    def __init__(self, dataset: Any) -> None:
        self.name, self.count, self._dataset = f"<{type(dataset).__name__}>", len(dataset), dataset
        if not self.count:
            raise UserError(f"{self.name} is empty")
        self._surveyed = np.unique(np.linspace(0, self.count - 1, _SURVEYED).astype(np.int64))
        first, draws = self._survey()
        repeats = all(map(np.array_equal, first, self._survey()[0]))
        self.is_random = draws or not repeats

        self._levels = None
        if values := [image for image in first if isinstance(image, np.ndarray)]:
            if len({image.shape[2] for image in values}) > 1:  # Then the first channel decides.
                values = [image[..., :1] for image in values]
            pixels = np.concatenate([image.reshape(-1, image.shape[2]) for image in values])
            self._levels = levels.of_array(pixels[None, None], self.name, reads_tones=True)
        shapes = [np.atleast_3d(image).shape for image in first]
        sizes = {Size(width, height) for height, width, _ in shapes}
        self.is_resizable = len(sizes) > 1
        side = statistics.median_low(map(min, sizes))
        self.size = Size(side, side) if self.is_resizable else sizes.pop()
        self.channels = 1 if all(map(_is_grey, first)) else 3
        self.notes = self._levels.notes() if self._levels else []
        if alpha := next((image.shape[2] for image in values if levels.has_alpha(image)), None):
            self.notes.append(levels.alpha_note(alpha))

        # A sample has to stand for the whole, and random images that cannot be repeated stand for nothing.
        digest = hashlib.sha256(str(self.count).encode())
        for image in first if repeats else ():
            digest.update(np.ascontiguousarray(image).data)
        self._fingerprint = digest.hexdigest()

    def _survey(self) -> tuple[list[Any], bool]:
        """Some images from all over the set, and whether making them drew random numbers."""
        with seeding.seeded([0]):
            before = seeding.positions()
            images = [self._image(index) for index in self._surveyed.tolist()]
            return [image.copy() for image in images], seeding.positions() != before

    def _image(self, index: int) -> Image.Image | np.ndarray:
        """A picture, or H×W×C values."""
        item = self._dataset[index]
        image = item[0] if isinstance(item, tuple | list) and item else item
        if isinstance(image, Image.Image):
            return image
        if not isinstance(image, Tensor | np.ndarray):
            raise UserError(
                f"item {index} of {self.name} is a {type(image).__name__}. Each must be a tensor, "
                "an array or a PIL image, or a tuple that starts with one"
            )
        if (values := arrays.channels_last(as_array(image)[None])) is None:
            raise UserError(
                f"item {index} of {self.name} has shape {list(image.shape)}. An image is C×H×W, H×W×C or H×W"
            )
        return values[0]

    def _pixels(self, index: int, size: Size, channels: int) -> np.ndarray:
        image = self._image(index)
        if isinstance(image, np.ndarray):
            scale = self._levels or levels.of_array(image[None], self.name, reads_tones=True)
            (low, high), _ = levels.spans(image)
            margin = _OVERSHOOT * (scale.white - scale.black)
            if not scale.black - margin <= low <= high <= scale.white + margin:
                raise UserError(
                    f"item {index} of {self.name} has values from {low:g} to {high:g}, "
                    f"and in the others black is {scale.black:g} and white is {scale.white:g}"
                )
            pixels = scale.eight_bit(image)
            if pixels.shape == (size.height, size.width, channels) and channels < 4:
                return pixels.copy()  # The Dataset may fill the same array again.
            image = from_pixels(pixels)
        return fit(image, size, channels)

    def streamed(self, size: Size, channels: int) -> Images:
        shape = (size.height, size.width, channels)
        remembers = not self.is_random and self.count * np.prod(shape) <= _MOST_REMEMBERED
        remembered: dict[int, np.ndarray] = {}

        def pixels(index: int) -> np.ndarray:
            found = remembered[index] if index in remembered else self._pixels(index, size, channels)
            return remembered.setdefault(index, found) if remembers else found

        def ask(indices: np.ndarray, seed: Sequence[int] = (0,)) -> np.ndarray:
            with seeding.seeded([*seed, int(indices[0])]):
                return np.stack([pixels(index) for index in indices.tolist()])

        return Images(self.count, size, channels, self._fingerprint, ask, ask=ask)

    def _label(self, index: int) -> Any:
        item = self._dataset[index]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise UserError(
                f"--conditional needs items of an image and its class, and {self.name} has no classes"
            )
        return as_array(item[1]).tolist()

    def labels(self, indices: Sequence[int]) -> Labels:
        dataset = self._dataset
        with seeding.preserved():
            surveyed = [self._label(index) for index in self._surveyed.tolist()]
            # torchvision's sets list their labels, which saves reading every image.
            listed = dataset.tensors[1] if type(dataset) is TensorDataset else getattr(dataset, "targets", ())
            found = as_array(listed)
            if len(found) != self.count or found[self._surveyed].tolist() != surveyed:
                every = counted(range(self.count), self.count, "Reading the classes")
                found = np.array([self._label(index) for index in every])
        return Labels(arrays.checked_labels(found, self.count, self.name)[indices].tolist())
