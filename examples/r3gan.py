"""A small R3GAN (Huang et al., 2024) for 32 px: python examples/r3gan.py [DATA]"""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import relfast

NOISE, WIDTHS = 64, (96, 96, 48, 24)  # At 4, 8, 16 and 32 px.
SETTINGS = {"noise": NOISE, "loss": "rsgan-r1r2", "size": 32}


class Block(nn.Module):
    """An inverted bottleneck with no normalisation. Its last layer starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.widen = nn.Conv2d(width, 2 * width, 1)
        self.grouped = nn.Conv2d(2 * width, 2 * width, 3, 1, 1, groups=width // 8)
        self.narrow = nn.Conv2d(2 * width, width, 1, bias=False)
        nn.init.zeros_(self.narrow.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.narrow(F.leaky_relu(self.grouped(F.leaky_relu(self.widen(x), 0.2)), 0.2))


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.basis, self.mix = nn.Parameter(torch.randn(1, WIDTHS[0], 4, 4)), nn.Linear(NOISE, WIDTHS[0])
        self.stages = nn.Sequential(Block(WIDTHS[0]))
        for inputs, outputs in pairwise(WIDTHS):
            double = nn.Upsample(scale_factor=2, mode="bilinear")
            self.stages.extend([nn.Conv2d(inputs, outputs, 1, bias=False), double, Block(outputs)])
        self.to_rgb = nn.Conv2d(WIDTHS[-1], 3, 1)

    def forward(self, noise: Tensor) -> Tensor:
        mix = self.mix(noise)[..., None, None]
        return self.to_rgb(self.stages(self.basis.to(mix.dtype) * mix)).tanh()


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential(nn.Conv2d(3, WIDTHS[-1], 1))
        for inputs, outputs in pairwise(WIDTHS[::-1]):
            self.stages.extend([Block(inputs), nn.AvgPool2d(2), nn.Conv2d(inputs, outputs, 1, bias=False)])
        width = WIDTHS[0]
        self.stages.extend([Block(width), nn.Conv2d(width, width, 4, groups=width, bias=False)])
        self.head = nn.Linear(width, 1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(images).flatten(1)).flatten()


if __name__ == "__main__":
    torch.manual_seed(0)
    data = sys.argv[1] if sys.argv[1:] else "demo"
    relfast.fit(data, generator=Generator(), critic=Critic(), out="runs/r3gan", **SETTINGS)
