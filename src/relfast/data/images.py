"""A set at a run's size: what the loaders and the scores read."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from relfast.system.size import Size
from relfast.system.world import ALONE, World


@dataclass(frozen=True)
class Images:
    count: int
    size: Size
    channels: int
    fingerprint: str  # Of the originals.
    take: Callable[[np.ndarray], np.ndarray]  # From indices to N×H×W×C uint8.
    # An image's file and upright size, if any decoder can be given it.
    original: Callable[[int], tuple[bytes, Size] | None] = lambda index: None
    name: Callable[[int], str] = lambda index: f"image {index}"
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    classes: dict[str, int] = field(default_factory=dict)  # Each label's name and count.
    # For images that are made on demand: `take`, with a seed. Their fingerprint covers at most a sample.
    ask: Callable[[np.ndarray, Sequence[int]], np.ndarray] | None = None

    @classmethod
    def of(cls, pixels: np.ndarray, fingerprint: str | None = None) -> "Images":
        count, height, width, channels = pixels.shape
        fingerprint = fingerprint or hashlib.sha256(pixels.tobytes()).hexdigest()
        return cls(count, Size(width, height), channels, fingerprint, pixels.__getitem__)

    def all(self) -> np.ndarray:
        return self.take(np.arange(self.count))

    def chosen(self, count: int | None) -> np.ndarray:
        """All in their order, or `count` that are the same for every run. Too few are gone through again."""
        if count is None or count == self.count:
            return np.arange(self.count)
        return np.resize(np.random.default_rng(0).permutation(self.count), count)

    def batches(self, count: int | None = None, world: World = ALONE, size: int = 0) -> Iterator[Tensor]:
        """This rank's share of the chosen images, as uint8, N×C×H×W."""
        indices, size = self.chosen(count), size or self.size.batch
        indices = indices[world.part(len(indices))]
        for start in range(0, len(indices), size):
            yield torch.from_numpy(self.take(indices[start : start + size])).permute(0, 3, 1, 2)


def as_colour(images: Tensor) -> Tensor:
    """uint8 N×C×H×W images with three channels. Transparency is laid on white."""
    if images.shape[1] < 4:
        return images.expand(-1, 3, -1, -1)
    return (255 - (255 - images[:, :3]) * (images[:, 3:] / 255)).round().to(torch.uint8)
