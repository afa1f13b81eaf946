"""The sliced Wasserstein distance between patches of Laplacian pyramids (Karras et al., 2018).

Karras et al. normalise each set by its own mean and deviation. Here the reals' serve for both, so
that wrong brightness or contrast counts against a generator.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.data.images import Images
from relfast.scores.metric import ImageSet, Metric
from relfast.world import ALONE, World

_SMALLEST_LEVEL, _PATCH, _PATCHES_PER_IMAGE, _DIRECTIONS = 16, 7, 32, 256


def _blur(x: Tensor, stride: int = 1) -> Tensor:
    taps = x.new_tensor([1, 4, 6, 4, 1]) / 16
    kernel = taps.outer(taps).expand(x.shape[1], 1, -1, -1)
    return F.conv2d(F.pad(x, (2, 2, 2, 2), mode="reflect"), kernel, stride=stride, groups=x.shape[1])


def pyramid(x: Tensor) -> list[Tensor]:
    levels = []
    while min(x.shape[2:]) >= 2 * _SMALLEST_LEVEL:
        smaller = _blur(x, stride=2)
        spread = torch.zeros_like(x)
        spread[..., ::2, ::2] = 4 * smaller
        levels.append(x - _blur(spread))
        x = smaller
    return [*levels, x]


def _patches(level: Tensor, stream: np.random.Generator) -> Tensor:
    windows = level.unfold(2, _PATCH, 1).unfold(3, _PATCH, 1)
    places = stream.integers(windows.shape[2:4], size=(len(level), _PATCHES_PER_IMAGE, 2))
    y, x = torch.from_numpy(places).to(level.device).unbind(2)
    return windows[torch.arange(len(level), device=level.device)[:, None], :, y, x].flatten(0, 1)


def _sorted(rows: Tensor) -> Tensor:
    # On a CPU, numpy's vectorised sort is many times faster than torch's.
    return torch.from_numpy(np.sort(rows.numpy())) if rows.is_cpu else rows.sort().values


class Reference(NamedTuple):
    deviations: list[Tensor]
    projections: list[Tensor]


def _projections(levels: list[Tensor], deviations: list[Tensor]) -> list[Tensor]:
    shape = (_DIRECTIONS, levels[0][0].numel())
    directions = F.normalize(torch.from_numpy(np.random.default_rng(0).standard_normal(shape)).to(levels[0]))
    return [
        _sorted(directions @ (patches / deviation).flatten(1).T)
        for patches, deviation in zip(levels, deviations, strict=True)
    ]


class SlicedWasserstein(Metric):
    """It sorts all its patches together, so every rank takes the whole of it."""

    name, flops = "swd", 1e8

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _levels(self, batches: Iterable[Tensor]) -> list[Tensor]:
        """For each level, patches from places that depend only on the image's position in the set."""
        levels: dict[int, tuple[np.random.Generator, list[Tensor]]] = {}
        for batch in batches:
            for number, level in enumerate(pyramid(batch.to(self._device).float())):
                stream, patches = levels.setdefault(number, (np.random.default_rng(number), []))
                patches.append(_patches(level, stream))
        return [torch.cat(patches) for _, patches in levels.values()]

    def reals_for(self, samples: int, images: int) -> int:
        return samples

    def reference(self, images: Images, count: int, world: World = ALONE) -> Reference:
        levels = self._levels(images.batches(count))
        # A channel that is flat in the reals is measured in grey levels.
        deviations = [patches.std((0, 2, 3), keepdim=True).clamp(min=1) for patches in levels]
        return Reference(deviations, _projections(levels, deviations))

    def score(self, reference: Reference, fakes: ImageSet, count: int, world: World = ALONE) -> float:
        """The mean over levels, times 1,000. It takes as many images as the reference did."""
        projections = _projections(self._levels(fakes.batches(count)), reference.deviations)
        pairs = zip(projections, reference.projections, strict=True)
        return 1000 * float(np.mean([fake.sub_(real).abs_().mean().item() for fake, real in pairs]))
