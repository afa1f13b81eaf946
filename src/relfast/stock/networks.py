"""The paper's networks as one would write them in stock PyTorch. They share no code with relfast's."""

from torch import nn

from relfast.models.architecture import Architecture


def _after(a: Architecture, channels: int, norm: str, gate: nn.Module) -> list[nn.Module]:
    if a.activation == "selu":
        return [nn.SELU(inplace=True)]
    last = nn.Tanh() if a.activation == "tanh" else gate
    return [nn.BatchNorm2d(channels), last] if norm == "batch" else [last]


def _finished(layers: list[nn.Module], norm: str) -> nn.Sequential:
    for layer in layers:
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight, 1, 0.02)
        elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, 0, 0.02)
            if norm == "spectral":
                nn.utils.spectral_norm(layer)
    return nn.Sequential(*layers)


def generator(a: Architecture) -> nn.Sequential:
    standard = a.arch == "standard"

    def up(inputs: int, outputs: int) -> list[nn.Module]:
        if a.upsample == "nearest":
            return [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1)]
        return [nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1, bias=standard)]

    layers: list[nn.Module]
    if standard:
        c = a.generator_width * 8
        layers = [nn.Linear(a.noise, c * a.base[0] * a.base[1]), nn.Unflatten(1, (c, *a.base))]
    else:
        c = a.generator_width * 2 ** (a.halvings - 1)
        layers = [nn.Unflatten(1, (a.noise, 1, 1)), nn.ConvTranspose2d(a.noise, c, a.base, bias=False)]
        layers += _after(a, c, a.generator_norm, nn.ReLU(inplace=True))
    while c > a.generator_width:
        layers += up(c, c // 2) + _after(a, c // 2, a.generator_norm, nn.ReLU(inplace=True))
        c //= 2
    layers += [nn.Conv2d(c, a.channels, 3, padding=1)] if standard else up(c, a.channels)
    return _finished([*layers, nn.Tanh()], a.generator_norm)


def critic(a: Architecture) -> nn.Sequential:
    w, inputs = a.critic_width, a.channels * a.pack
    layers: list[nn.Module] = []
    if a.arch == "standard":
        for i, outputs in enumerate([w, w, 2 * w, 2 * w, 4 * w, 4 * w, 8 * w]):
            layers.append(nn.Conv2d(inputs, outputs, 3 + i % 2, stride=1 + i % 2, padding=1))
            layers += _after(a, outputs, a.critic_norm if i < 6 else "none", nn.LeakyReLU(0.1, inplace=True))
            inputs = outputs
        layers += [nn.Flatten(), nn.Linear(inputs * a.base[0] * a.base[1], 1)]
    else:
        for i in range(a.halvings):
            bias = a.critic_bias == "on" and not i
            layers.append(nn.Conv2d(inputs, w * 2**i, 4, stride=2, padding=1, bias=bias))
            inputs = w * 2**i
            layers += _after(a, inputs, a.critic_norm if i else "none", nn.LeakyReLU(0.2, inplace=True))
        layers.append(nn.Conv2d(inputs, 1, a.base, bias=False))
    return _finished([*layers, nn.Flatten(0)], a.critic_norm)
