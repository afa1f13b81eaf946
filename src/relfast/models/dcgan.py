"""DCGAN (Radford et al., 2016), with as many layers as the image size needs."""

from itertools import pairwise

import torch
from torch import nn

from relfast.models.architecture import Architecture
from relfast.models.layers import Critic, Generator, Head, Stem, Unflatten, activation, doubling, initialised


def generator(a: Architecture) -> nn.Module:
    widths = [a.generator_width << level for level in reversed(range(a.halvings))]
    layers = [Stem(a.latent, widths[0], a.base, bias=False), Unflatten(a.base)]
    for inputs, outputs in pairwise([*widths, a.channels]):
        layers += activation(a, inputs, a.generator_norm) + doubling(a, inputs, outputs, bias=False)
    return Generator(*initialised([*layers, nn.Tanh()]), classes=a.classes)


def critic(a: Architecture) -> nn.Module:
    widths = [a.critic_width << level for level in range(a.halvings)]
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([a.channels * a.pack, *widths]):
        norm = a.critic_norm if layers else "none"
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), *activation(a, outputs, norm, leak=0.2)]
    if a.critic_bias == "on":  # From zero: random biases slow the start.
        layers[0].bias = nn.Parameter(torch.zeros(widths[0]))
    return Critic(*initialised([*layers, Head(a, widths[-1], bias=False)]))
