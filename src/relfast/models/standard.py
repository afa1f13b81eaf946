"""The standard CNN of Miyato et al., "Spectral normalization for GANs", 2018, as the paper uses it."""

from torch import nn

from relfast.models.architecture import Architecture
from relfast.models.layers import Critic, Generator, Head, Unflatten, activation, doubling, initialised


def generator(a: Architecture) -> nn.Module:
    width = 8 * a.generator_width
    layers = [nn.Linear(a.latent, width * a.base[0] * a.base[1]), Unflatten(a.base)]
    for _ in range(3):
        layers += doubling(a, width, width // 2, bias=True) + activation(a, width // 2, a.generator_norm)
        width //= 2
    layers += [nn.Conv2d(width, a.channels, 3, 1, 1), nn.Tanh()]
    return Generator(*initialised(layers), classes=a.classes)


def critic(a: Architecture) -> nn.Module:
    layers: list[nn.Module] = []
    inputs, width = a.channels * a.pack, a.critic_width
    for _ in range(3):
        layers += [nn.Conv2d(inputs, width, 3, 1, 1), *activation(a, width, a.critic_norm, leak=0.1)]
        layers += [nn.Conv2d(width, width, 4, 2, 1), *activation(a, width, a.critic_norm, leak=0.1)]
        inputs, width = width, 2 * width
    layers += [nn.Conv2d(inputs, width, 3, 1, 1), *activation(a, width, "none", leak=0.1)]
    # The paper's head is a linear layer, so it keeps torch's starting weights and has no spectral norm.
    return Critic(*initialised(layers), Head(a, width, bias=True))
