"""The trained part of the critic of the preset `photos`: a small head for each of the backbone's views."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from relfast.models.architecture import Architecture
from relfast.models.backbone import View, views
from relfast.models.layers import BuiltIn, Critic, Head


class _First(nn.Conv2d):
    """Undoes the view's scale, on the weights, which are far fewer than the features."""

    def __init__(self, view: View, outputs: int, kernel: int) -> None:
        super().__init__(view.channels, outputs, kernel, 2, 1)
        self._gain = 1 / view.scale

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self._gain, self.bias, self.stride, self.padding)


def _head(a: Architecture, view: View) -> nn.Module:
    """One logit for each image. Its weights do not depend on the image's size, so a run can grow."""
    width, kernel = a.critic_width, 3
    widths = [width, 2 * width] if view.stride == 8 else [width]
    if view.stride == 1:
        widths, kernel = [math.ceil(width / 2), width, 2 * width], 4
    layers: list[nn.Module] = [_First(view, widths[0], kernel), nn.LeakyReLU(0.2, inplace=True)]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, kernel, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    return Critic(*layers, nn.AdaptiveAvgPool2d(1), Head(a, widths[-1], bias=False, kernel=(1, 1)))


class Heads(BuiltIn, nn.ModuleList):
    def __init__(self, a: Architecture) -> None:
        super().__init__(_head(a, view) for view in views(a))

    def forward(self, seen: Sequence[Tensor], labels: Tensor | None = None) -> list[Tensor]:
        return [head(view, labels) for head, view in zip(self, seen, strict=True)]
