"""A small StyleGAN2 (Karras et al., 2020) for 32 px: python examples/stylegan2.py [DATA]"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import relfast

NOISE, WIDTHS = 64, (128, 128, 64, 32)  # At 4, 8, 16 and 32 px.
SETTINGS = {"noise": NOISE, "loss": "rasgan-r1r2", "size": 32}


class Modulated(nn.Module):
    """A convolution that is scaled by the style and then demodulated, with noise and a gate after it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.style, self.conv = nn.Linear(NOISE, inputs), nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False)
        self.noise_gain, self.bias = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = (1 + self.style(w)).to(x.dtype)
        norms = (style.square() @ self.conv.weight.square().sum((2, 3)).T + 1e-8).rsqrt()
        x = self.conv(x * style[..., None, None])
        noise = self.noise_gain * torch.randn(len(x), 1, *x.shape[2:], device=x.device)
        x = x * norms[..., None, None].to(x.dtype) + noise.to(x.dtype) + self.bias[:, None, None].to(x.dtype)
        return F.leaky_relu(x, 0.2) * 2**0.5


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mapping = nn.Sequential(nn.Linear(NOISE, NOISE), nn.LeakyReLU(0.2), nn.Linear(NOISE, NOISE))
        self.start = nn.Parameter(torch.randn(1, WIDTHS[0], 4, 4))
        self.layers = nn.ModuleList(map(Modulated, (WIDTHS[0], *WIDTHS), WIDTHS))
        self.to_rgb = nn.Conv2d(WIDTHS[-1], 3, 1)

    def forward(self, noise: Tensor) -> Tensor:
        w, x = self.mapping(noise), self.start.expand(len(noise), -1, -1, -1)
        for number, layer in enumerate(self.layers):
            x = layer(F.interpolate(x, scale_factor=2, mode="bilinear") if number else x, w)
        return self.to_rgb(x).tanh()


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(inputs, inputs, 3, 1, 1), nn.Conv2d(inputs, outputs, 4, 2, 1)
        self.skip = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = F.leaky_relu(self.second(F.leaky_relu(self.first(x), 0.2)), 0.2)
        return (y + self.skip(F.avg_pool2d(x, 2))) * 0.5**0.5


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = WIDTHS[::-1]
        self.body = nn.Sequential(
            nn.Conv2d(3, widths[0], 1), nn.LeakyReLU(0.2), *map(Down, widths, widths[1:])
        )
        self.last, self.head = nn.Conv2d(widths[-1] + 1, widths[-1], 3, 1, 1), nn.Conv2d(widths[-1], 1, 4)

    def forward(self, images: Tensor) -> Tensor:
        x = self.body(images)
        # Minibatch deviation, in groups of four.
        deviation = (x.float().unflatten(0, (4, -1)).var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3))
        x = torch.cat([x, deviation.to(x.dtype).repeat(4).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)], 1)
        return self.head(F.leaky_relu(self.last(x), 0.2)).flatten()


if __name__ == "__main__":
    torch.manual_seed(0)
    data = sys.argv[1] if sys.argv[1:] else "demo"
    relfast.fit(data, generator=Generator(), critic=Critic(), out="runs/stylegan2", **SETTINGS)
