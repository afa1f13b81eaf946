"""A critic on the features of a frozen, pretrained ResNet-18, after Projected GAN (Sauer et al., 2021).

A small head judges each of five views of an image: three levels of features, the pixels at about 32 px, and a
patch of pixels at their full size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from relfast.models.architecture import Architecture
from relfast.models.layers import BuiltIn, Logits, shares

MODEL = "resnet18.a1_in1k"  # timm's, under the Apache 2.0 licence.
_LEVELS = ((64, 4), (128, 8), (256, 16))  # Channels, and stride.
_PIXELS = 32
_IMAGENET_GAIN = 2.2  # It brings [−1, 1] to about the deviation that the network was trained on.
# A good critic's slope, on features of unit deviation and for each 1,024 of them. A penalty sees it as 1.
_SLOPE = 0.06


class _View(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def halvings(self) -> int:
        """Until the short side is 4 to 7."""
        return max(0, min(self.height, self.width).bit_length() - 3)

    @property
    def scale(self) -> float:
        """What the view is multiplied by where the penalty is taken, so that one weight suits every view."""
        logits = (self.height >> self.halvings) * (self.width >> self.halvings)
        return _SLOPE * logits * math.sqrt(1024 / math.prod(self))


def _pooling(a: Architecture) -> int:
    return max(1, min(a.size) // _PIXELS)


def views(a: Architecture) -> list[_View]:
    width, height = a.size
    found = [_View(c, math.ceil(height / stride), math.ceil(width / stride)) for c, stride in _LEVELS]
    found.append(_View(a.channels, height // _pooling(a), width // _pooling(a)))
    if _pooling(a) > 1:
        found.append(_View(a.channels, _PIXELS, _PIXELS))
    return found


class Backbone(nn.Module):
    """Give `resnet` its weights, and call `freeze`."""

    gains: nn.ParameterList
    shifts: nn.ParameterList

    def __init__(self, a: Architecture) -> None:
        from torchvision.models import resnet18

        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.resnet = resnet18().eval()
        del self.resnet.layer4, self.resnet.fc
        self._views, self._pooling = views(a), _pooling(a)
        self.gains = nn.ParameterList(torch.ones(channels, 1, 1) for channels, _ in _LEVELS)
        self.shifts = nn.ParameterList(torch.zeros(channels, 1, 1) for channels, _ in _LEVELS)

    def _features(self, x: Tensor) -> list[Tensor]:
        if x.shape[1] == 4:  # Laid on white.
            x = 1 + (x[:, :3] - 1) * ((x[:, 3:] + 1) / 2)
        x = (_IMAGENET_GAIN * x.expand(-1, 3, -1, -1)).contiguous(memory_format=torch.channels_last)
        net, levels = self.resnet, []
        x = net.maxpool(net.relu(net.bn1(net.conv1(x))))
        for layer in (net.layer1, net.layer2, net.layer3):
            levels.append(x := layer(x))
        return levels

    @torch.no_grad()
    def freeze(self, images: Sequence[Tensor]) -> None:
        """Folds the norms into the convolutions, and evens out the features of these batches of reals."""
        for block in list(self.resnet.modules()):
            for conv, norm in (("conv1", "bn1"), ("conv2", "bn2"), ("0", "1")):
                if isinstance(getattr(block, norm, None), nn.BatchNorm2d):
                    setattr(block, conv, fuse_conv_bn_eval(getattr(block, conv), getattr(block, norm)))
                    setattr(block, norm, nn.Identity())
        levels = [torch.cat(level) for level in zip(*map(self._features, images), strict=True)]
        for level, view, gain, shift in zip(levels, self._views, self.gains, self.shifts, strict=False):
            # A channel that is nearly flat in the reals is not magnified.
            deviation = level.std((0, 2, 3), correction=0) + 0.1 * level.std() + 1e-6
            gain.copy_(view.scale / deviation[:, None, None])
            shift.copy_(-level.mean((0, 2, 3))[:, None, None] * gain)

    def forward(self, x: Tensor) -> list[Tensor]:
        pixels = [F.avg_pool2d(x, self._pooling)]
        if self._pooling > 1:
            top, left = ((side - _PIXELS) // 2 for side in x.shape[2:])
            pixels.append(x[:, :, top : top + _PIXELS, left : left + _PIXELS])
        levels = map(torch.addcmul, self.shifts, self._features(x), self.gains)
        return [
            *levels,
            *(y * view.scale for y, view in zip(pixels, self._views[len(_LEVELS) :], strict=True)),
        ]


class _Head(nn.Module):
    """A map of 4×4 or so logits."""

    def __init__(self, view: _View, width: int, widest: int, classes: int) -> None:
        super().__init__()
        self._scale, self.body, inputs = view.scale, nn.Sequential(), view.channels
        for shape in [(4, 2, 1)] * view.halvings or [(3, 1, 1)]:
            self.body.extend([nn.Conv2d(inputs, width, *shape), nn.LeakyReLU(0.2, inplace=True)])
            inputs, width = width, min(2 * width, widest)
        self.logits = Logits(inputs, 1, 1)
        if classes:
            self.projection = nn.Parameter(torch.zeros(classes, inputs, 1, 1))

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        x = self.body(x / self._scale).to(self.logits.weight.dtype)
        if labels is None:
            return self.logits(x)
        chosen = shares(labels, len(self.projection)).to(x.dtype) @ self.projection.flatten(1).to(x.dtype)
        return self.logits(x) + (x * chosen[..., None, None]).sum(1, keepdim=True)


class Heads(BuiltIn):
    """The part of the critic that is trained."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        width = a.critic_width
        self.heads = nn.ModuleList(
            _Head(view, width if number < len(_LEVELS) else math.ceil(width / 2), 2 * width, a.classes)
            for number, view in enumerate(views(a))
        )

    def forward(self, levels: Sequence[Tensor], labels: Tensor | None = None) -> list[Tensor]:
        return [head(level, labels) for head, level in zip(self.heads, levels, strict=True)]
