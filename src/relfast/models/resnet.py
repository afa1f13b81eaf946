"""Residual networks in the spirit of R3GAN (Huang et al., 2024), which need no normalisation."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from relfast.models.architecture import Architecture
from relfast.models.layers import Critic, Generator, Head, Stem, Unflatten, activation

_WIDEST, _GROUP, _LEAK = 512, 16, 0.2


class Closing(nn.Conv2d):
    """A block's last layer. It starts at zero, so that the block starts as the identity."""


class Block(nn.Sequential):
    def __init__(self, a: Architecture, width: int, norm: str) -> None:
        inner = 2 * width
        super().__init__(
            nn.Conv2d(width, inner, 1),
            *activation(a, inner, norm, _LEAK),
            nn.Conv2d(inner, inner, 3, 1, 1, groups=inner // _GROUP if inner % _GROUP == 0 else 1),
            *activation(a, inner, norm, _LEAK),
            Closing(inner, width, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _widths(a: Architecture, narrowest: int) -> list[int]:
    """For each resolution, from the image's down."""
    return [min(narrowest << level, max(narrowest, _WIDEST)) for level in range(a.halvings + 1)]


@torch.no_grad()
def _initialise(network: nn.Module) -> nn.Module:
    """Each layer keeps the variance of its input, as there may be no norm to restore it."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            inputs = len(layer.weight) if isinstance(layer, Stem) else layer.weight[0].numel()
            layer.weight.normal_(0, 0 if isinstance(layer, Closing) else 1 / math.sqrt(inputs))
            if layer.bias is not None:
                layer.bias.zero_()
    return network


def generator(a: Architecture) -> nn.Module:
    widths = _widths(a, a.generator_width)[::-1]
    layers = [Stem(a.latent, widths[0], a.base, bias=False), Unflatten(a.base)]
    for inputs, outputs in pairwise(widths):
        doubled = nn.Upsample(scale_factor=2, mode="nearest" if a.upsample == "nearest" else "bilinear")
        layers += [Block(a, inputs, a.generator_norm), nn.Conv2d(inputs, outputs, 1, bias=False), doubled]
    layers += [Block(a, widths[-1], a.generator_norm), nn.Conv2d(widths[-1], a.channels, 1), nn.Tanh()]
    return _initialise(Generator(*layers, classes=a.classes))


def critic(a: Architecture) -> nn.Module:
    widths = _widths(a, a.critic_width)
    layers: list[nn.Module] = [nn.Conv2d(a.channels * a.pack, widths[0], 1)]
    for inputs, outputs in pairwise(widths):
        layers += [
            Block(a, inputs, a.critic_norm),
            nn.AvgPool2d(2),
            nn.Conv2d(inputs, outputs, 1, bias=False),
        ]
    return _initialise(Critic(*layers, Block(a, widths[-1], a.critic_norm), Head(a, widths[-1], bias=False)))
