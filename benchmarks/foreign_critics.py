"""Critics in the styles of other trainers, for `relfast.critic_loss` and `relfast.gradient_penalty`."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import spectral_norm
from torch.nn.utils.parametrizations import weight_norm


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Conv2d(inputs, inputs, 3, padding=1),
            nn.Conv2d(inputs, outputs, 3, padding=1),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.second(F.leaky_relu(self.first(F.leaky_relu(x, 0.2)), 0.2))
        return (F.avg_pool2d(h, 2) + self.skip(F.avg_pool2d(x, 2))) * 0.5**0.5


def residual(width: int) -> nn.Module:
    """Residual blocks with average pooling, as in WGAN-GP's and StyleGAN2's critics."""
    blocks = [_Block(width << level, width << level + 1) for level in range(3)]
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 1)]
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *head)


class UNet(nn.Module):
    """A logit for each pixel, with spectral norm and skip connections, as in Real-ESRGAN's critic."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width << level for level in range(3)]
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)
        self.down = nn.ModuleList(spectral_norm(nn.Conv2d(c, 2 * c, 4, 2, 1, bias=False)) for c in widths)
        self.up = nn.ModuleList(spectral_norm(nn.Conv2d(2 * c, c, 3, 1, 1, bias=False)) for c in widths[::-1])
        self.extra = nn.ModuleList(
            spectral_norm(nn.Conv2d(width, width, 3, 1, 1, bias=False)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x, skips = F.leaky_relu_(self.first(x), 0.2), []
        for layer in self.down:
            skips.append(x)
            x = F.leaky_relu_(layer(x), 0.2)
        for layer in self.up:
            x = F.leaky_relu_(layer(F.interpolate(x, scale_factor=2, mode="bilinear")), 0.2) + skips.pop()
        for layer in self.extra:
            x = F.leaky_relu_(layer(x), 0.2)
        return self.last(x)


def waveform(width: int) -> nn.Module:
    """Strided, grouped 1-D convolutions with weight norm, as in MelGAN's critic."""
    layers: list[nn.Module] = [nn.ReflectionPad1d(7), weight_norm(nn.Conv1d(1, width, 15)), nn.LeakyReLU(0.2)]
    for inputs in (width, 4 * width):
        layers += [
            weight_norm(nn.Conv1d(inputs, 4 * inputs, 41, 4, 20, groups=inputs // 4)),
            nn.LeakyReLU(0.2),
        ]
    layers += [weight_norm(nn.Conv1d(16 * width, 16 * width, 5, padding=2)), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, weight_norm(nn.Conv1d(16 * width, 1, 3, padding=1)))


def smooth(width: int) -> nn.Module:
    """Linear layers, layer norm and GELU: nothing in it has a closed form."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(width, 1))


def _low_pass(*taps: float) -> Tensor:
    line = torch.tensor(taps) / sum(taps)
    return torch.outer(line, line)[None, None]


class _Bottleneck(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 2 * width
        self.expand, self.reduce = (
            nn.Conv2d(width, inner, 1, bias=False),
            nn.Conv2d(inner, width, 1, bias=False),
        )
        self.grouped = nn.Conv2d(inner, inner, 3, 1, 1, groups=max(1, inner // 16), bias=False)
        self.biases = nn.ParameterList(0.1 * torch.randn(inner) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for layer, bias in zip((self.expand, self.grouped), self.biases, strict=True):
            h = layer(h)
            h = F.leaky_relu_(h + bias.to(h.dtype).view(-1, 1, 1), 0.2)
        return x + self.reduce(h)


class Bottlenecks(nn.Module):
    """Grouped residual blocks, biases added by hand, a fixed filter and a class projection, as in R3GAN."""

    filter: Tensor

    def __init__(self, width: int, size: int, classes: int = 10) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, width, 1, bias=False)
        self.stages = nn.ModuleList(
            nn.Sequential(_Bottleneck(width), _Bottleneck(width)) for _ in range(size.bit_length() - 2)
        )
        self.basis = nn.Conv2d(width, width, 4, groups=width, bias=False)
        self.last, self.embedding = nn.Linear(width, width, bias=False), nn.Embedding(classes, width)
        self.register_buffer("filter", _low_pass(1, 3, 3, 1))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        x = self.stages[0](self.first(x))
        for stage in list(self.stages)[1:]:
            planes = F.conv2d(x.reshape(-1, 1, *x.shape[2:]), self.filter, stride=2, padding=1)
            x = stage(planes.view(*x.shape[:2], *planes.shape[2:]))
        return (self.last(self.basis(x).flatten(1)) * self.embedding(labels)).sum(1)


class _Equalised(nn.Module):
    """A convolution whose weight is scaled when it is used. One that halves the size blurs first."""

    filter: Tensor

    def __init__(
        self, inputs: int, outputs: int, kernel: int, halves: bool = False, gate: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if gate else None
        self.halves, self.padding = halves, kernel // 2
        self.register_buffer("filter", _low_pass(1, 3, 3, 1).repeat(inputs, 1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.weight[0].numel() ** -0.5
        if self.halves:
            blurred = F.conv2d(F.pad(x, [self.padding + 1] * 4), self.filter, groups=x.shape[1])
            x = F.conv2d(blurred, weight, stride=2)
        else:
            x = F.conv2d(x, weight, padding=self.padding)
        if self.bias is None:
            return x
        return F.leaky_relu(x + self.bias.to(x.dtype).view(-1, 1, 1), 0.2) * 2**0.5


class Deviation(nn.Module):
    """Equalised residual blocks and minibatch deviation, as in StyleGAN2."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        widths = [width << min(level, 2) for level in range(size.bit_length() - 2)]
        self.first, self.joining = _Equalised(3, width, 1), _Equalised(widths[-1] + 1, widths[-1], 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(_Equalised(a, a, 3), _Equalised(a, b, 3, halves=True)) for a, b in pairwise(widths)
        )
        self.skips = nn.ModuleList(_Equalised(a, b, 1, halves=True, gate=False) for a, b in pairwise(widths))
        self.last = nn.Sequential(
            nn.Flatten(), nn.Linear(16 * widths[-1], widths[-1]), nn.LeakyReLU(0.2), nn.Linear(widths[-1], 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block, skip in zip(self.blocks, self.skips, strict=True):
            x = (block(x) + skip(x)) * 0.5**0.5
        groups = x.unflatten(0, (min(4, len(x)), -1))
        deviation = ((groups - groups.mean(0)).square().mean(0) + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        return self.last(self.joining(torch.cat([x, deviation.repeat(len(groups), 1, 4, 4)], 1)))


def batch_norm(width: int, size: int) -> nn.Module:
    """Pairs of convolutions with batch norm, as in ESRGAN's VGG-style critic."""
    layers: list[nn.Module] = [nn.Conv2d(3, width, 3, 1, 1), nn.LeakyReLU(0.2, inplace=True)]
    inputs = width
    for level in range(size.bit_length() - 3):
        outputs = width << min(level, 3)
        shapes = [(inputs, outputs, 3, 1), (outputs, outputs, 4, 2)]
        for a, b, kernel, stride in shapes if level else shapes[1:]:
            layers += [nn.Conv2d(a, b, kernel, stride, 1, bias=False), nn.BatchNorm2d(b)]
            layers.append(nn.LeakyReLU(0.2, inplace=True))
        inputs = outputs
    head = [nn.Flatten(), nn.Linear(16 * inputs, 100), nn.LeakyReLU(0.2, inplace=True), nn.Linear(100, 1)]
    return nn.Sequential(*layers, *head)


class Scales(nn.Module):
    """The waveform critic at three sampling rates, as in MelGAN and HiFi-GAN."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.critics = nn.ModuleList(waveform(width) for _ in range(3))

    def forward(self, x: Tensor) -> list[Tensor]:
        logits = []
        for critic in self.critics:
            logits.append(critic(x))
            x = F.avg_pool1d(x, 4, 2, 1)
        return logits
