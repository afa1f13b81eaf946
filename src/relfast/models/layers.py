"""The layers that the architectures share. All of them keep a channels-last batch that way."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relfast.models.architecture import Architecture
from relfast.ops.doubling import transposed_convolution
from relfast.system.layout import flatten_channels_last


class Unflatten(nn.Module):
    def __init__(self, base: tuple[int, int]) -> None:
        super().__init__()
        self.base = base

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (*self.base, -1)).permute(0, 3, 1, 2)


class Stem(nn.ConvTranspose2d):
    """An unpadded transposed convolution from a 1×1 input, computed as the matrix product that it is."""

    def forward(self, noise: Tensor, output_size: list[int] | None = None) -> Tensor:
        return noise @ flatten_channels_last(self.weight)


class Doubling(nn.ConvTranspose2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 4, 2, 1, bias=False)

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        return transposed_convolution(x, self.weight)


class Logits(nn.Conv2d):
    """A critic's last layer, which is never in half precision.

    Nothing anchors a relativistic critic's logits, and at -11 bfloat16 moves in steps of 0.06.
    """


class Head(Logits):
    """One logit from the whole feature map."""

    def __init__(
        self, architecture: Architecture, inputs: int, bias: bool, kernel: tuple[int, int] | None = None
    ) -> None:
        super().__init__(inputs, 1, kernel or architecture.base, bias=bias)
        if architecture.classes:
            self.projection = nn.Parameter(torch.zeros(architecture.classes, inputs, 1, 1))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        features = flatten_channels_last(x).to(self.weight.dtype)
        if labels is None:
            return F.linear(features, flatten_channels_last(self.weight), self.bias).view(-1)
        # Projection (Miyato and Koyama, 2018), written as a weight for each class to keep the closed form.
        weights = self.weight + self.projection / math.sqrt(math.prod(self.kernel_size))
        bias = None if self.bias is None else self.bias.expand(len(weights))
        return F.linear(features, flatten_channels_last(weights), bias).gather(1, labels[:, None]).view(-1)


class BuiltIn(nn.Module):
    """The trainer asks a network these two things."""

    def float32_parameters(self) -> Iterator[nn.Parameter]:
        for layer in self.modules():
            if isinstance(layer, Logits | nn.BatchNorm2d):
                yield from layer.parameters()

    def muon_parameters(self) -> Iterator[Tensor]:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) and not isinstance(
                layer, Logits
            ):
                yield layer.weight


class Critic(BuiltIn, nn.Sequential):
    """Layers that end in a `Head`."""

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        *layers, head = self
        for layer in layers:
            x = layer(x)
        return head(x, labels)


def shares(labels: Tensor, classes: int) -> Tensor:
    """N×classes, from N labels or from such shares."""
    return labels if labels.ndim == 2 else labels[:, None] == torch.arange(classes, device=labels.device)


class Generator(BuiltIn, nn.Sequential):
    """Its first layer takes the noise and a one-hot class. A longer class vector drowns out the noise."""

    def __init__(self, *layers: nn.Module, classes: int = 0) -> None:
        super().__init__(*layers)
        self.classes = classes

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """`labels` may also be N×classes, a blend of classes for each image."""
        if labels is None:
            return super().forward(noise)
        return super().forward(torch.cat([noise, shares(labels, self.classes).to(noise.dtype)], 1))


def doubling(architecture: Architecture, inputs: int, outputs: int, bias: bool) -> list[nn.Module]:
    if architecture.upsample == "nearest":
        return [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, 1, 1)]
    return [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1) if bias else Doubling(inputs, outputs)]


def activation(architecture: Architecture, channels: int, norm: str, leak: float = 0.0) -> list[nn.Module]:
    """What follows a hidden convolution."""
    if architecture.activation == "selu":  # It normalises by itself, so it replaces batch norm.
        return [nn.SELU(inplace=True)]
    # Running statistics would not suit averaged weights. The sampler measures its own.
    layers: list[nn.Module] = [nn.BatchNorm2d(channels, track_running_stats=False)] if norm == "batch" else []
    if architecture.activation == "tanh":
        return [*layers, nn.Tanh()]
    return [*layers, nn.LeakyReLU(leak, inplace=True) if leak else nn.ReLU(inplace=True)]


@torch.no_grad()
def initialised(layers: Iterable[nn.Module]) -> nn.Sequential:
    """The layers with the paper's starting weights."""
    network = nn.Sequential(*layers)
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight.normal_(0, 0.02)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.weight.normal_(1, 0.02)
    return network
