"""The sliced Wasserstein distance between patches of Laplacian pyramids (Karras et al., 2018).

Karras et al. normalise each set by its own mean and deviation. Here the reals' serve for both, so
that wrong brightness or contrast counts against a generator.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.data.images import Images
from relfast.scores.metric import ImageSet, Metric
from relfast.system.world import ALONE, World

MOST_SWD_SAMPLES = 16_384  # As many as Karras et al. use.
_SMALLEST_LEVEL, _PATCH, _PATCHES_PER_IMAGE, _DIRECTIONS = 16, 7, 32, 256
_BINS, _KNEE = 2048, 2.0
_MOST_IMAGES = 128  # At once.


def _halved(x: Tensor) -> Tensor:
    """Every other row, after the filter 1 4 6 4 1. Sums of rows are faster than its convolution."""
    padded, rows = F.pad(x, (0, 0, 2, 2), mode="reflect"), (x.shape[2] + 1) // 2
    a, b, c, d, e = (padded[:, :, tap::2][:, :, :rows] for tap in range(5))
    return (a + e).add_(b + d, alpha=4).add_(c, alpha=6).div_(16)


def _doubled(x: Tensor, rows: int) -> Tensor:
    """Rows of zeros between these, and then the same filter times two."""
    padded = torch.cat([x[:, :, 1, None], x, x[:, :, -1 - rows % 2, None]], 2)
    before, after = padded[:, :, :-2], padded[:, :, 2:]
    pairs = (before + after).add_(x, alpha=6).div_(8), (x + after).div_(2)
    return torch.stack(pairs, 3).flatten(2, 3)[:, :, :rows]


def pyramid(x: Tensor) -> list[Tensor]:
    levels = []
    while min(x.shape[2:]) >= 2 * _SMALLEST_LEVEL:
        turned = _halved(_halved(x).mT)
        levels.append(x - _doubled(_doubled(turned, x.shape[3]).mT.contiguous(), x.shape[2]))
        x = turned.mT.contiguous()
    return [*levels, x]


def _patches(level: Tensor, stream: np.random.Generator) -> Tensor:
    windows = level.unfold(2, _PATCH, 1).unfold(3, _PATCH, 1)
    places = stream.integers(windows.shape[2:4], size=(len(level), _PATCHES_PER_IMAGE, 2))
    y, x = torch.from_numpy(places).to(level.device).unbind(2)
    return windows[torch.arange(len(level), device=level.device)[:, None], :, y, x].flatten(0, 1)


def _directions(length: int, like: Tensor) -> Tensor:
    return F.normalize(
        torch.from_numpy(np.random.default_rng(0).standard_normal((_DIRECTIONS, length))).to(like)
    )


class _Histograms:
    """The number and the sum of the values in each bin, for each direction.

    Sorting would need every value at once. The distance is also the area between two distribution
    functions, and these give that area exactly in every bin but those where the functions cross.
    """

    def __init__(self, device: torch.device) -> None:
        self._counts, self._sums = torch.zeros(2, _DIRECTIONS, _BINS, dtype=torch.float64, device=device)

    def add(self, values: Tensor) -> None:
        # The bins are equal in x / (|x| + knee), so they cover every number and are finest near 0.
        squeezed = values / values.abs().add_(_KNEE)
        bins = squeezed.add_(1).mul_(_BINS / 2).long().clamp_(max=_BINS - 1)
        self._counts.scatter_add_(1, bins, self._counts.new_ones(()).expand(bins.shape))
        self._sums.scatter_add_(1, bins, values.double())

    def areas(self) -> Tensor:
        """Under the distribution function, from −∞ to each bin's upper edge."""
        squeezed = torch.arange(1, _BINS, device=self._sums.device, dtype=torch.float64) * (2 / _BINS) - 1
        # The last edge is at infinity. It adds the same to any set's area, so 0 can stand for it.
        edges = F.pad(_KNEE * squeezed / (1 - squeezed.abs()), (0, 1))
        return (edges * self._counts.cumsum(1) - self._sums.cumsum(1)) / self._counts[0].sum()


def distance(a: Tensor, b: Tensor) -> float:
    """The mean Wasserstein distance over the directions, from two sets' `areas`."""
    return F.pad(a - b, (1, 0)).diff().abs().sum(1).mean().item()


class Reference(NamedTuple):
    deviations: list[Tensor]
    areas: list[Tensor]


class SlicedWasserstein(Metric):
    """It is quick, so every rank takes the whole of it."""

    name, flops = "swd", 1e8

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _levels(self, batches: Iterable[Tensor]) -> Iterator[list[Tensor]]:
        """For each batch and level, patches from places that depend only on the image's place in the set."""
        stream = functools.cache(np.random.default_rng)
        for batch in batches:
            for images in batch.split(_MOST_IMAGES):
                levels = pyramid(images.to(self._device).contiguous().float())
                yield [_patches(level, stream(number)) for number, level in enumerate(levels)]

    def _deviations(self, batches: Iterable[Tensor]) -> list[Tensor]:
        moments: Any = 0
        for levels in self._levels(batches):
            x = torch.stack(levels).double()
            moments += len(levels[0]) * torch.stack([(x**power).mean((1, 3, 4)) for power in range(3)])
        mean, square = moments[1:] / moments[0]
        # A channel that is flat in the reals is measured in grey levels.
        return list((square - mean**2).clamp(min=1).sqrt().float()[..., None, None])

    def _areas(self, batches: Iterable[Tensor], deviations: list[Tensor]) -> list[Tensor]:
        histograms = [_Histograms(self._device) for _ in deviations]
        directions = _directions(len(deviations[0]) * _PATCH**2, deviations[0])
        for levels in self._levels(batches):
            for histogram, patches, deviation in zip(histograms, levels, deviations, strict=True):
                histogram.add(directions @ (patches / deviation).flatten(1).T)
        return [histogram.areas() for histogram in histograms]

    def reals_for(self, samples: int, images: int) -> int:
        return samples

    def reference(self, images: Images, count: int, world: World = ALONE) -> Reference:
        deviations = self._deviations(images.batches(count))
        return Reference(deviations, self._areas(images.batches(count), deviations))

    def score(self, reference: Reference, fakes: ImageSet, count: int, world: World = ALONE) -> float:
        """The mean over levels, times 1,000."""
        areas = self._areas(fakes.batches(count), reference.deviations)
        return 1000 * float(np.mean(list(map(distance, areas, reference.areas))))
