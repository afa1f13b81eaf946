"""The networks, one architecture a file."""

import torch
from torch import nn

from relfast.models import dcgan, heads, modulated, resnet, standard
from relfast.models.architecture import Architecture
from relfast.models.layers import Head

_MODULES = {"standard": standard, "dcgan": dcgan, "resnet": resnet, "modulated": modulated}


def build_generator(architecture: Architecture) -> nn.Module:
    return _MODULES[architecture.arch].generator(architecture)


def build_critic(architecture: Architecture) -> nn.Module:
    """With a backbone, it is the heads that come after that."""
    if architecture.backbone != "none":
        return heads.Heads(architecture)
    return _MODULES[architecture.arch].critic(architecture)


def build(architecture: Architecture, seed: int) -> tuple[nn.Module, nn.Module]:
    """A new generator and critic. The caller's random stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build_generator(architecture), build_critic(architecture)


def spectral_weights(network: nn.Module, arch: str) -> dict[str, bool]:
    """The weights that spectral norm applies to, and whether each is a transposed convolution's."""
    return {
        f"{name}.weight": isinstance(layer, nn.ConvTranspose2d)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)
        and not (arch == "standard" and isinstance(layer, Head))
        and not isinstance(layer, resnet.Closing)  # It starts at zero, which has no direction.
    }
