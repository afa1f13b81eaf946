"""Moves a generator's noise about, and keeps its length: a generator fades its picture for a short noise."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

_PATTERN_SIDE = 16


def most_typical(batches: Iterable[Tensor]) -> int:
    """The place of the image whose pattern is most like the others', among those of good contrast.

    The image that is nearest to the others would be the most faded one, so contrast is set aside.
    """
    contrasts, patterns = [], []
    for images in map(Tensor.float, batches):
        contrasts.append(images.std((2, 3)).mean(1))
        small = F.adaptive_avg_pool2d(images, _PATTERN_SIDE)
        patterns.append(F.normalize((small - small.mean((2, 3), keepdim=True)).flatten(1)))
    count, pattern = sum(map(len, contrasts)), torch.cat(patterns)
    good = torch.cat(contrasts).argsort(stable=True)[count // 2 : count * 3 // 4]
    return int(good[(pattern[good] @ pattern.mean(0)).argmax()])


def truncated(noise: Tensor, typical: Tensor, truncation: float) -> Tensor:
    """Turned towards the typical noise: all the way at 0, and not at all at 1. Above 1 it is lengthened."""
    return truncation * noise + math.sqrt(max(0, 1 - truncation**2)) * typical


def between(start: Tensor, end: Tensor, share: float) -> Tensor:
    """On an arc from each row of `start` to that of `end`."""
    if share == 0:
        return start
    angle = share * math.pi / 2
    length = start.norm(dim=1, keepdim=True).lerp(end.norm(dim=1, keepdim=True), share)
    return length * F.normalize(start * math.cos(angle) + end * math.sin(angle))
