"""What the critic of the preset `photos` sees of an image, after Projected GAN (Sauer et al., 2021).

Each view is either pixels or a level of features of a frozen, pretrained ResNet-18. The whole image is seen
at about 128 px. Every doubling beyond that adds only a patch, so a large image costs little more, and a run
that grows keeps all the views that it had.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from relfast.models.architecture import Architecture

MODEL = "resnet18.a1_in1k"  # timm's, under the Apache 2.0 licence.
_LEVELS = ((64, 8), (128, 8), (256, 16))  # Channels, and stride. The first level is pooled to its stride.
_SMALLEST_WHOLE, _PATCH, _PATCH_LEVELS, _PIXELS = 96, 64, 2, 32
_IMAGENET_GAIN = 2.2  # It brings [−1, 1] to about the deviation that the network was trained on.
# A good head's slope, on features of unit deviation and for each 1,024 of them. A penalty sees it as 1.
_SLOPE = 0.027


class View(NamedTuple):
    channels: int
    height: int
    width: int
    stride: int = 1  # In pixels.

    @property
    def scale(self) -> float:
        """What the view is multiplied by where the penalty is taken, so that one weight suits every view."""
        return _SLOPE * math.sqrt(1024 / (self.channels * self.height * self.width))


def _octaves(a: Architecture) -> int:
    """How often an image is halved to be seen whole."""
    return max(0, (min(a.size) // _SMALLEST_WHOLE).bit_length() - 1)


def _pooling(height: int, width: int) -> int:
    return max(1, min(height, width) // _PIXELS)


def views(a: Architecture) -> list[View]:
    def at(height: int, width: int, levels: int) -> list[View]:
        features = [View(c, math.ceil(height / s), math.ceil(width / s), s) for c, s in _LEVELS[:levels]]
        return [*features, View(a.channels, min(height, _PIXELS), min(width, _PIXELS))]

    height, width = a.size.height >> _octaves(a), a.size.width >> _octaves(a)
    outline = View(a.channels, height // _pooling(height, width), width // _pooling(height, width))
    return [outline, *at(height, width, len(_LEVELS)), *at(_PATCH, _PATCH, _PATCH_LEVELS) * _octaves(a)]


def _pooled(x: Tensor, factor: int) -> Tensor:
    """Whole rows are averaged first, as torch's pooling is slow with few channels."""
    if factor == 1:
        return x
    x = x[:, :, : x.shape[2] // factor * factor] if x.shape[2] % factor else x
    rows = x.permute(0, 2, 3, 1).unflatten(1, (-1, factor)).mean(2)
    return F.avg_pool2d(rows.permute(0, 3, 1, 2), (1, factor))


def _patches(x: Tensor, side: int) -> Tensor:
    """One from each image. Its centre is anywhere, and it is then moved inside, so the edges are seen too."""
    count, channels, height, width = x.shape
    centres = torch.rand(2, count, 1, device=x.device)
    rows, columns = (
        ((centre * (length + 1)).long() - side // 2).clamp(0, max(0, length - side))
        + torch.arange(min(side, length), device=x.device)
        for centre, length in zip(centres, (height, width), strict=True)
    )
    sources = (rows[:, :, None] * width + columns[:, None]).view(count, -1, 1).expand(-1, -1, channels)
    pixels = x.permute(0, 2, 3, 1).flatten(1, 2).gather(1, sources)
    return pixels.unflatten(1, (rows.shape[1], -1)).permute(0, 3, 1, 2)


def _by_blocks(first: nn.Conv2d) -> nn.Module:
    """The 7×7 convolution of stride 2 as a 4×4 one on 2×2 blocks, which halves its backward pass."""
    convolution = nn.utils.skip_init(nn.Conv2d, 12, first.out_channels, 4)
    convolution.weight.copy_(F.pixel_unshuffle(F.pad(first.weight, (1, 0, 1, 0)), 2))
    convolution.bias = first.bias
    return nn.Sequential(nn.ZeroPad2d((4, 2, 4, 2)), nn.PixelUnshuffle(2), convolution)


class Backbone(nn.Module):
    """Give `resnet` its weights, and call `freeze`. The patches' places are drawn from torch's stream."""

    def __init__(self, a: Architecture) -> None:
        from torchvision.models import resnet18

        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.resnet = resnet18().eval()
        del self.resnet.layer4, self.resnet.fc
        self._views, self._octaves = views(a), _octaves(a)
        self.gains = nn.ParameterList(torch.full((v.channels, 1, 1), v.scale) for v in self._views)
        self.shifts = nn.ParameterList(torch.zeros(v.channels, 1, 1) for v in self._views)

    def _features(self, x: Tensor, count: int) -> list[Tensor]:
        if x.shape[1] == 4:  # Laid on white.
            x = 1 + (x[:, :3] - 1) * ((x[:, 3:] + 1) / 2)
        x = (_IMAGENET_GAIN * x.expand(-1, 3, -1, -1)).contiguous(memory_format=torch.channels_last)
        net, levels = self.resnet, []
        x = net.maxpool(net.bn1(net.conv1(x))).relu()  # These two commute, and the pool's result is smaller.
        for layer in (net.layer1, net.layer2, net.layer3)[:count]:
            levels.append(x := layer(x))
        return [F.avg_pool2d(levels[0], 2, ceil_mode=True), *levels[1:]]

    def _seen(self, x: Tensor) -> list[Tensor]:
        whole = _pooled(x, 2**self._octaves)
        seen = [_pooled(whole, _pooling(*whole.shape[2:]))]
        seen += [*self._features(whole, len(_LEVELS)), _patches(whole, _PIXELS)]
        for octave in reversed(range(self._octaves)):
            patch = _pooled(_patches(x, _PATCH << octave), 2**octave)
            seen += [*self._features(patch, _PATCH_LEVELS), _patches(patch, _PIXELS)]
        return seen

    @torch.no_grad()
    def freeze(self, images: Sequence[Tensor]) -> None:
        """Folds the norms into the convolutions, and evens out the features of these batches of reals."""
        for block in list(self.resnet.modules()):
            for conv, norm in (("conv1", "bn1"), ("conv2", "bn2"), ("0", "1")):
                if isinstance(getattr(block, norm, None), nn.BatchNorm2d):
                    setattr(block, conv, fuse_conv_bn_eval(getattr(block, conv), getattr(block, norm)))
                    setattr(block, norm, nn.Identity())
        self.resnet.conv1 = _by_blocks(self.resnet.conv1)
        seen = map(torch.cat, zip(*map(self._seen, images), strict=True))
        for x, view, gain, shift in zip(seen, self._views, self.gains, self.shifts, strict=True):
            if view.stride > 1:
                # A channel that is nearly flat in the reals is not magnified.
                deviation = x.std((0, 2, 3), correction=0) + 0.1 * x.std() + 1e-6
                gain.div_(deviation[:, None, None])
                shift.copy_(-x.mean((0, 2, 3))[:, None, None] * gain)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [
            torch.addcmul(shift, seen, gain) if view.stride > 1 else seen * view.scale
            for seen, view, gain, shift in zip(
                self._seen(x), self._views, self.gains, self.shifts, strict=True
            )
        ]
