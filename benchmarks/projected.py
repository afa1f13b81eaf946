"""The baseline on photos: a small Projected GAN (Sauer et al., 2021) in tuned stock PyTorch.

A DCGAN generator meets heads on three levels of a frozen ResNet-18 and one on the pixels at 32 px. It has
`rasgan` with R1 + R2, Muon, augmentation, an averaged generator, channels-last, and bfloat16 if it can.
On a GPU it is compiled, but for the passes that are differentiated twice, and replayed from a CUDA graph.
"""

import copy
import math

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse

from benchmarks.stock import graphed
from benchmarks.stock_optimiser import StockOptimiser
from relfast import reference
from relfast.ops.plain_augment import KINDS, UNIFORMS, augment
from relfast.system import hardware

_BATCH, _NOISE, _PIXELS = 16, 128, 32
_RATE_OF_GENERATOR, _RATE_OF_CRITIC, _PENALTY, _AVERAGE = 2e-3, 1e-3, 160, 0.05


def _generator(side: int) -> nn.Module:
    widths = [min(side * 2 >> level, 256) for level in range(side.bit_length() - 3)]
    network = nn.Sequential(nn.Linear(_NOISE, 16 * widths[0], bias=False), nn.Unflatten(1, (-1, 4, 4)))
    for inputs, outputs in zip(widths, [*widths[1:], 3], strict=True):
        doubling = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        network.extend([nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), doubling])
    for weight in network.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, 0, 0.02)
    return network.append(nn.Tanh())


def _head(view: Tensor, width: int) -> nn.Module:
    """A 4×4 map of logits."""
    network, inputs = nn.Sequential(), view.shape[1]
    for _ in range(view.shape[2].bit_length() - 3):
        network.extend([nn.Conv2d(inputs, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)])
        inputs, width = width, min(2 * width, 128)
    return network.append(nn.Conv2d(inputs, 1, 1))


def _backbone() -> fx.GraphModule:
    network = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3)
    )
    return fuse(network.eval()).requires_grad_(False)  # type: ignore[return-value]


class Projected:
    def __init__(self, images: Tensor, seed: int, compiled: bool = False) -> None:
        """`images` is uint8, N×3×S×S, where S is a power of two from 128. It trains on their device."""
        torch.manual_seed(seed)
        self._images, self._steps = images.contiguous(memory_format=torch.channels_last), 0
        self._device = device = images.device
        self._dtype = torch.bfloat16 if hardware.has_bfloat16(device) else torch.float32
        self._generator, self._backbone = _generator(images.shape[2]), _backbone().to(device, self._dtype)
        levels = self._backbone(2.2 * self._reals(64))
        self._means = [x.float().mean((0, 2, 3), keepdim=True).to(x) for x in levels]
        self._spreads = [
            (x.float().std((0, 2, 3), keepdim=True) + 0.1 * x.float().std()).to(x) for x in levels
        ]
        *levels, pixels = self._views(self._reals(2))
        self._heads = nn.ModuleList([*(_head(level, 64) for level in levels), _head(pixels, 32)])
        for network in (self._generator, self._backbone, self._heads):
            network.to(device).to(memory_format=torch.channels_last)
        self._average = copy.deepcopy(self._generator).requires_grad_(False)
        self._of_generator, self._of_critic = (
            StockOptimiser(network, self._dtype, 5, compiled) for network in (self._generator, self._heads)
        )
        # The share of the learning rates, and how far the average moves. At 0, a step changes no weight.
        self._share, self._move = torch.zeros(2, device=device)
        self._inputs = torch.compile(self._both_sides, dynamic=False) if compiled else self._both_sides
        self._judge = torch.compile(self._logits, dynamic=False) if compiled else self._logits
        self._launch = graphed(self._step) if images.is_cuda else self._step

    def _reals(self, count: int) -> Tensor:
        numbers = torch.randint(len(self._images), [count], device=self._device)
        return (self._images[numbers] / 127.5 - 1).to(self._dtype)

    def _views(self, x: Tensor) -> list[Tensor]:
        x = augment(x, torch.rand(len(x), UNIFORMS, device=self._device), KINDS)
        levels = zip(self._backbone(2.2 * x), self._means, self._spreads, strict=True)
        pixels = F.avg_pool2d(x, x.shape[2] // _PIXELS)
        return [*((y - mean) / spread for y, mean, spread in levels), pixels]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._dtype == torch.bfloat16, False)

    def _both_sides(self) -> tuple[list[Tensor], list[Tensor]]:
        with self._autocast():
            generated = self._generator(torch.randn(_BATCH, _NOISE, device=self._device))
        return self._views(self._reals(_BATCH)), self._views(generated)

    def _logits(self, views: list[Tensor]) -> list[Tensor]:
        with self._autocast():
            return [head(view).float() for head, view in zip(self._heads, views, strict=True)]

    def _step(self) -> None:
        reals, fakes = self._inputs()  # One pass of the frozen backbone serves both updates.
        both = [torch.cat(pair).detach().requires_grad_() for pair in zip(reals, fakes, strict=True)]
        logits = self._logits(both)
        total = torch.stack([x.sum() / x[0].numel() for x in logits]).sum()
        slopes = torch.autograd.grad(total, both, create_graph=True)
        # Each slope counts by its view's size, so that one weight suits every head.
        penalty = sum(g.float().square().sum() * (g[0].numel() / 1024 / _BATCH) for g in slopes)
        real, fake = [x[:_BATCH] for x in logits], [x[_BATCH:] for x in logits]
        loss = len(real) * reference.discriminator_loss(real, fake, "rasgan") + _PENALTY / 2 * penalty
        self._of_critic.descend(loss, self._share * _RATE_OF_CRITIC)
        self._heads.requires_grad_(False)
        loss = reference.generator_loss([x.detach() for x in real], self._judge(fakes), "rasgan")
        self._of_generator.descend(loss, self._share * _RATE_OF_GENERATOR)
        self._heads.requires_grad_(True)
        for ours, theirs in zip(self._average.parameters(), self._generator.parameters(), strict=True):
            ours.lerp_(theirs.detach(), self._move)

    def step(self, progress: float) -> None:
        """The rates fall to a fifth as `progress` goes from 0 to 1."""
        self._steps += 1
        self._share.fill_(0.6 + 0.4 * math.cos(math.pi * progress))
        self._move.fill_(1 - 0.5 ** (1 / (_AVERAGE * self._steps)))
        self._launch()

    def sample(self, count: int) -> Tensor:
        batches = torch.randn(count, _NOISE, device=self._device).split(100)
        return torch.cat([self._average(noise).add(1).mul(127.5).round().byte() for noise in batches])
