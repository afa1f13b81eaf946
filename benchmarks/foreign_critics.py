"""Critics in the styles of other trainers, for `relfast.gradient_penalty`."""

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
