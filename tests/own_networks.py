"""Small networks in the ways that people write them, for 8 px images."""

import torch
import torch.nn.functional as F
from torch import nn

import relfast

IMAGES = torch.randint(256, (24, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
TINY = {
    "batch_size": 4,
    "precision": "fp32",
    "device": "cpu",
    "eval_samples": 16,
    "metric": "swd",
    "noise": 6,
    "anneal": 100,
}


class Generator(nn.Module):
    """With running statistics, injected noise, and a `view` that channels-last would break."""

    def __init__(self, side=8, classes=0):
        super().__init__()
        self.side, self.first = side, nn.Linear(6, 4 * side * side)
        self.norm, self.last = nn.BatchNorm2d(4), nn.Conv2d(4, 3, 3, 1, 1)
        self.embedding = nn.Embedding(classes, 6) if classes else None

    def forward(self, noise, labels=None):
        noise = noise if labels is None else noise + self.embedding(labels)
        x = self.norm(self.first(noise).view(-1, 4, self.side, self.side)).relu()
        x = self.last(x + 0.1 * torch.randn(x.shape, device=x.device))
        return x.view(len(x), -1).tanh().view_as(x)


class Critic(nn.Module):
    """With a frozen layer, a fixed filter, spectral norm, dropout, an unused layer, and two heads."""

    def __init__(self, classes=0, dropout=0.2):
        super().__init__()
        self.frozen, self.dropout = nn.Conv2d(3, 4, 1).requires_grad_(False), dropout
        self.register_buffer("blur", torch.full((1, 1, 2, 2), 0.25).expand(4, 1, 2, 2))
        self.conv, self.unused = nn.utils.spectral_norm(nn.Conv2d(4, 4, 3, 1, 1)), nn.Linear(2, 2)
        self.patches, self.whole = nn.Conv2d(4, 1, 1), nn.Linear(4, 1)
        self.embedding = nn.Embedding(classes, 4) if classes else None

    def forward(self, x, labels=None):
        x = F.conv2d(self.frozen(x), self.blur, stride=2, groups=4)
        x = F.dropout(F.leaky_relu(self.conv(x), 0.2), self.dropout, self.training)
        pooled = x.mean((2, 3)) if labels is None else x.mean((2, 3)) * self.embedding(labels)
        return self.patches(x), self.whole(pooled)


def pair(seed=0, classes=0):
    torch.manual_seed(seed)
    return {"generator": Generator(classes=classes), "critic": Critic(classes)}


def fit(data=IMAGES, **keywords):
    return relfast.fit(data, **TINY | {"out": "run", "steps": 3} | keywords)
