"""A generator in which the noise also sets every norm's gain and shift (Chen et al., 2019), and every
resolution adds to the picture (Karras et al., 2020). Its critic on pixels is DCGAN's."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relfast.models import dcgan
from relfast.models.architecture import Architecture
from relfast.models.layers import BuiltIn, Doubling, Unflatten, shares
from relfast.ops import doubling

_WIDEST, _STYLE = 256, 128
# The numbers of the stages that double a picture to about 64, 128 and 256 px.
_FIRST_DETAILED, _FIRST_NARROW, _FIRST_SMOOTH = 3, 4, 5
critic = dcgan.critic


class _SmoothDoubling(nn.ConvTranspose2d):
    """Nearest-neighbour doubling and then a 3×3 convolution, at the cost of one transposed convolution.

    A flat input stays flat, so it draws no grid (Odena et al., 2016). In coarse stages it learns too slowly.
    """

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight = 2 * F.avg_pool2d(F.pad(self.weight, (1, 1, 1, 1)), 2, 1)
        return doubling.transposed_convolution(x, weight)


def _modulated(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """relu(gain x + shift). Both are repeated along a row, as a few channels do not fill a vector."""
    pixels = x.permute(0, 2, 3, 1)
    gain, shift = (each.repeat(1, x.shape[3])[:, None] for each in (gain, shift))
    return torch.addcmul(shift, pixels.flatten(2), gain).relu_().view_as(pixels).permute(0, 3, 1, 2)


def _leading(x: Tensor, channels: int) -> Tensor:
    """`x[:, :channels]`, with a gradient that is channels-last."""
    return x if channels == x.shape[1] else x.permute(0, 2, 3, 1)[..., :channels].permute(0, 3, 1, 2)


class _Stage(nn.Module):
    """Doubles the feature map, and the picture so far."""

    def __init__(self, inputs: int, outputs: int, channels: int, number: int) -> None:
        super().__init__()
        self._adds_detail = outputs == channels or number >= _FIRST_DETAILED
        self.norm = nn.BatchNorm2d(inputs, affine=False, track_running_stats=False)
        self.style = nn.Linear(_STYLE, 2 * inputs)
        self.to_picture = nn.Conv2d(inputs, channels, 1, bias=False)
        self.double_size = (
            Doubling(inputs, outputs)
            if number < _FIRST_SMOOTH
            else _SmoothDoubling(inputs, outputs, 3, bias=False)
        )

    def forward(self, x: Tensor, picture: Tensor | None, style: Tensor) -> tuple[Tensor, Tensor]:
        gain, shift = self.style(style).chunk(2, 1)
        x = _modulated(self.norm(x), 1 + gain, shift)
        picture = self.to_picture(x) if picture is None else picture + self.to_picture(x)
        x, picture = self.double_size(x), doubling.bilinear(picture)
        # These are all the channels of the last stage. They stay in the picture when a run grows past it.
        return x, picture + _leading(x, picture.shape[1]) if self._adds_detail else picture


def _widths(a: Architecture) -> list[int]:
    """They do not depend on the image's size, so a run can grow."""
    narrowest = max(a.generator_width, a.channels)
    shifts = (max(0, _FIRST_NARROW - stage) for stage in range(a.halvings))
    return [min(narrowest << shift, max(_WIDEST, narrowest)) for shift in shifts]


class Generator(BuiltIn):
    def __init__(self, a: Architecture) -> None:
        super().__init__()
        widths = _widths(a)
        self.mapping = nn.Linear(a.noise, _STYLE)
        self.stem = nn.Linear(a.noise, widths[0] * a.base[0] * a.base[1], bias=False)
        self.unflatten = Unflatten(a.base)
        self.stages = nn.ModuleList(
            _Stage(inputs, outputs, a.channels, number)
            for number, (inputs, outputs) in enumerate(pairwise([*widths, a.channels]))
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) and layer is not self.mapping:
                nn.init.normal_(layer.weight, 0, 0.02)
        if a.classes:  # Each class shifts the noise.
            self.projection = nn.Parameter(0.5 * torch.randn(a.classes, a.noise, 1, 1))

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """`labels` may also be N×classes, a blend of classes for each image."""
        if labels is not None:
            noise = noise + shares(labels, len(self.projection)).to(noise.dtype) @ self.projection.flatten(1)
        style, x, picture = self.mapping(noise).relu(), self.unflatten(self.stem(noise)), None
        for stage in self.stages:
            x, picture = stage(x, picture, style)
        return picture.tanh()  # type: ignore[union-attr]


def generator(a: Architecture) -> nn.Module:
    return Generator(a)
