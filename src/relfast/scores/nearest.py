"""Which images look most alike, by the distance between their pixels at a small size."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.data.images import as_colour

_SIDE = 32


def _vectors(images: Tensor) -> Tensor:
    """Scaled so that a distance is the root mean square of the difference in grey levels."""
    shape = min(images.shape[2], _SIDE), min(images.shape[3], _SIDE)
    x = F.adaptive_avg_pool2d(as_colour(images).cpu().double(), shape).flatten(1)
    return x / x.shape[1] ** 0.5


def spacing(images: Tensor) -> float:
    """The median distance from an image to the nearest other one."""
    distances = torch.cdist(x := _vectors(images), x).fill_diagonal_(torch.inf)
    return distances.min(1).values.median().item()


def neighbours(
    images: Tensor, batches: Iterable[Tensor], count: int, mirrored: bool
) -> tuple[Tensor, Tensor]:
    """For each image, the distances to its nearest in the batches, and their positions there."""
    views = [_vectors(x) for x in (images, *[images.flip(3)] * mirrored)]
    distances, positions = torch.empty(len(images), 0), torch.empty(len(images), 0, dtype=torch.int64)
    seen = 0
    for batch in batches:
        others = _vectors(batch)
        distances = torch.cat([distances, torch.stack([torch.cdist(x, others) for x in views]).amin(0)], 1)
        positions = torch.cat([positions, torch.arange(seen, seen + len(batch)).expand(len(images), -1)], 1)
        distances, best = distances.topk(min(count, distances.shape[1]), largest=False)
        positions, seen = positions.gather(1, best), seen + len(batch)
    return distances, positions
