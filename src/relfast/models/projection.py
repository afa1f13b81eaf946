"""Finds the noise whose picture is nearest to a given image, by gradient descent from several starts."""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.models.sampler import Inputs, Sampler

STEPS = 200
_CANDIDATES, _SEED, _SMALL_SIDE = 1024, 2**42, 16
# Some starts lead nowhere, so all are tried for a share of the steps before the best goes on alone.
_STARTS, _TRIAL_SHARE = 8, 0.15
_RATE = 0.15
_TEXTURE_SCALES, _TEXTURE_WEIGHT = 3, 4
_LENGTH_WEIGHT = 0.4  # Against long noise, for which the generator was never trained.


def _small(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images.float(), _SMALL_SIDE).flatten(1)


def _features(images: Tensor) -> list[Tensor]:
    """The pixels at each scale, and how much detail lies where. By pixels alone, the nearest is a blur."""
    scales = [images]
    while len(scales) <= _TEXTURE_SCALES or min(scales[-1].shape[2:]) >= _SMALL_SIDE:
        scales.append(F.avg_pool2d(scales[-1], 2))
    textures = []
    for fine, coarse in itertools.pairwise(scales[: _TEXTURE_SCALES + 1]):
        variance = (F.avg_pool2d(fine.square(), 2) - coarse.square()).mean(1, keepdim=True)
        textures.append((_TEXTURE_WEIGHT * (F.avg_pool2d(variance, 2) + 1e-4)).sqrt())
    return [*(scale / math.sqrt(len(scales)) for scale in scales), *textures]


def _errors(images: Tensor, wanted: list[Tensor]) -> Tensor:
    pairs = zip(_features(images), wanted, strict=True)
    return torch.stack([(ours - theirs).square().mean((1, 2, 3)) for ours, theirs in pairs]).sum(0)


def _rows(inputs: Inputs, chosen: Tensor) -> Inputs:
    noise, labels = inputs
    return noise[chosen], None if labels is None else labels[chosen]


class Projector:
    def __init__(self, sampler: Sampler, label: int | str | None = None, steps: int = STEPS) -> None:
        """Without a `label`, each image's class is found too."""
        self._sampler, self._steps = sampler, steps
        count = max(_CANDIDATES, len(sampler.classes))
        noise, labels = next(sampler.inputs(count, _SEED, label, batch=count))
        places = torch.arange(count, device=noise.device)
        if labels is not None and label is None:  # A rare class gets as many tries as a common one.
            labels = places % len(sampler.classes)
        self._candidates = noise, labels
        drawn = (sampler.draw(*_rows(self._candidates, part)) for part in places.split(sampler.batch))
        self._looks = torch.cat(list(map(_small, drawn)))
        self.batch = max(1, sampler.batch // _STARTS)

    def _descend(self, start: Inputs, wanted: list[Tensor], steps: range) -> Iterator[Inputs]:
        noise, labels = start[0].clone().requires_grad_(), start[1]
        optimiser = torch.optim.Adam([noise], betas=(0.9, 0.99))
        for step in steps:
            optimiser.param_groups[0]["lr"] = _RATE * math.cos(math.pi / 2 * step / self._steps) ** 2
            optimiser.zero_grad()
            # By the logarithm, the length counts for less the nearer the picture comes.
            fit = (_errors(self._sampler(noise, labels), wanted) + 1e-6).log()
            (fit + _LENGTH_WEIGHT * noise.square().mean(1)).sum().backward()
            optimiser.step()
            yield noise.detach(), labels

    def search(self, images: Tensor) -> Iterator[Inputs]:
        """Yields after each step. The last holds the inputs for these uint8 N×C×H×W images."""
        images, trial = images.to(self._sampler.device), int(_TRIAL_SHARE * self._steps)
        starts = torch.cdist(_small(images), self._looks).topk(_STARTS, largest=False).indices
        wanted = _features(images / 127.5 - 1)
        for_each_start = [x.repeat_interleave(_STARTS, 0) for x in wanted]
        tried = _rows(self._candidates, starts.flatten())
        for tried in self._descend(tried, for_each_start, range(trial)):  # noqa: B020
            yield tried
        best = _errors(self._sampler(*tried), for_each_start).view(-1, _STARTS).argmin(1)
        first_starts = _STARTS * torch.arange(len(images), device=best.device)
        yield from self._descend(_rows(tried, first_starts + best), wanted, range(trial, self._steps))
