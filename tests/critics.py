"""Critics that try to trip the closed forms, and the plain autograd update to compare with."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import foreign_critics
from relfast.ops import cpu_rules, tail


def as_if_large(monkeypatch):
    """These critics are so small that some of the closed forms would be passed over."""
    monkeypatch.setattr(tail, "FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(cpu_rules, "FEWEST_ELEMENTS", 0)


class Around(nn.Module):
    """`function(self, x)` between two convolutions."""

    def __init__(self, function, *layers, heads=lambda self, x: self.last(x)):
        super().__init__()
        self.first, self.middle, self.last = (
            nn.Conv2d(3, 4, 3, padding=1),
            nn.Conv2d(4, 4, 3, 1, 1),
            nn.Conv2d(4, 1, 3),
        )
        self.layers, self.function, self.heads = nn.Sequential(*layers), function, heads

    def forward(self, x):
        return self.heads(self, F.leaky_relu(self.function(self, self.first(x)), 0.2))


def around(*layers):
    return Around(lambda self, x: self.layers(x), *layers)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def hooked(self, x):
    x = self.middle(x)
    x.register_hook(lambda gradient: None if gradient is None else 2 * gradient)
    return x


def written_through_a_view(self, x):
    x = self.middle(x)
    x[:, :2].relu_()
    return x


def script(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(module)


def scripted():
    return script(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 3), nn.ReLU()))


def partly_frozen():
    critic = around(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    critic.last.requires_grad_(False)
    critic.layers[1].requires_grad_(False)
    return critic


def frozen_backbone():
    critic = Around(lambda self, x: self.middle(F.gelu(x)))
    critic.first.requires_grad_(False)
    return critic


class Pooled(nn.Module):
    """One logit for each sample, from a critic that has many."""

    def __init__(self, critic):
        super().__init__()
        self.critic = critic

    def forward(self, x):
        return [scale.reshape(len(x), -1).mean(1) for scale in scales(self.critic(x))]


IMAGES = (3, 3, 8, 8)
CRITICS = {
    "residual": (lambda: foreign_critics.residual(2), IMAGES),
    "u-net": (lambda: foreign_critics.UNet(2), IMAGES),
    "waveform": (lambda: foreign_critics.waveform(4), (2, 1, 64)),
    "smooth": (lambda: foreign_critics.smooth(6), (5, 6)),
    "vectors": (
        lambda: nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Linear(7, 1)),
        (5, 6),
    ),
    "video": (
        lambda: nn.Sequential(nn.Conv3d(1, 2, 2), nn.ReLU(), nn.AvgPool3d(2), nn.Conv3d(2, 1, 1)),
        (2, 1, 5, 5, 5),
    ),
    "batch norm": (lambda: around(nn.BatchNorm2d(4), nn.Tanh(), nn.BatchNorm2d(4, affine=False)), IMAGES),
    "batch norm in eval mode": (lambda: around(nn.BatchNorm2d(4)).eval(), IMAGES),
    "instance norm": (lambda: around(nn.InstanceNorm2d(4, affine=True)), IMAGES),
    "transposed, dilated": (
        lambda: around(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2, dilation=2)),
        IMAGES,
    ),
    "pools, pads": (lambda: around(nn.ReplicationPad2d(1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(3)), IMAGES),
    "reflecting": (lambda: around(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.PReLU()), IMAGES),
    "negative leak": (lambda: around(nn.LeakyReLU(-0.5)), IMAGES),
    "dropout": (lambda: around(nn.Dropout(0.3)), IMAGES),
    "square": (lambda: Around(lambda self, x: x * self.middle(x)), IMAGES),
    "shared weights": (lambda: Around(lambda self, x: self.middle(self.middle(x).relu())), IMAGES),
    "batch deviation": (lambda: Around(lambda self, x: x + x.std(0)), IMAGES),
    "weights from the input": (
        lambda: Around(lambda self, x: F.conv2d(x, self.middle.weight * x.mean())),
        IMAGES,
    ),
    "custom backward": (lambda: Around(lambda self, x: Reverse.apply(self.middle(x))), IMAGES),
    "tensor hook": (lambda: Around(hooked), IMAGES),
    "in-place view": (lambda: Around(written_through_a_view), IMAGES),
    "checkpointed": (
        lambda: Around(lambda s, x: checkpoint(lambda y: s.middle(y).relu(), x, use_reentrant=False)),
        IMAGES,
    ),
    "torchscript": (scripted, IMAGES),
    "partly frozen": (partly_frozen, IMAGES),
    "minibatch deviation": (lambda: foreign_critics.Deviation(2, 8), IMAGES),
    "vgg": (lambda: foreign_critics.batch_norm(2, 8), IMAGES),
    "scales": (lambda: foreign_critics.Scales(4), (2, 1, 64)),
    "two heads": (
        lambda: Around(lambda s, x: x, heads=lambda s, y: [s.last(y), [s.middle(y).mean((1, 2, 3))]]),
        IMAGES,
    ),
    "the same logits twice": (lambda: Around(lambda s, x: x, heads=lambda s, y: [s.last(y)] * 2), IMAGES),
    "one curved head": (
        lambda: Around(lambda s, x: x, heads=lambda s, y: [s.last(y), s.middle(y).tanh()]),
        IMAGES,
    ),
    "a head on a head": (
        lambda: Around(lambda s, x: x, heads=lambda s, y: [z := s.last(y), z.sin()]),
        IMAGES,
    ),
    "batch mean": (lambda: Around(lambda self, x: self.middle(x - x.mean(0))), IMAGES),
    "frozen backbone": (frozen_backbone, IMAGES),
    "a weight that is also a bias": (
        lambda: Around(lambda s, x: x * (b := s.middle.bias.view(4, 1, 1)) + b),
        IMAGES,
    ),
}


def setup(name, device="cpu", dtype=torch.float64):
    make, shape = CRITICS[name]
    return make().to(device, dtype), *torch.randn(2, *shape, dtype=dtype, device=device)


def scales(logits):
    return [logits] if isinstance(logits, torch.Tensor) else [y for part in logits for y in scales(part)]


def norms(logits, x):
    (g,) = torch.autograd.grad(sum(y.sum() for y in scales(logits)), x, create_graph=True)
    return torch.linalg.vector_norm(g.flatten(1), dim=1)


def by_hand(critic, real, fake, kind, penalty_weight, args=()):
    """The total of "rasgan" with this penalty, and the two outputs."""
    real, fake = real.detach().requires_grad_(), fake.detach().requires_grad_()
    r, f = critic(real, *args), critic(fake, *args)
    pairs = list(zip(scales(r), scales(f), strict=True))
    total = sum(
        F.softplus(b.mean() - a, threshold=99).mean() + F.softplus(b - a.mean(), threshold=99).mean()
        for a, b in pairs
    )
    total = total / len(pairs)
    if kind == "gp":
        mix = torch.rand(len(real), *[1] * (real.ndim - 1), device=real.device)
        x = (mix * real + (1 - mix) * fake).detach().requires_grad_()
        total = total + penalty_weight * (norms(critic(x, *args), x) - 1).square().mean()
    for name, logits, x in (("r1", r, real), ("r2", f, fake)):
        if name in kind:
            total = total + penalty_weight / 2 * norms(logits, x).square().mean()
    return total, r, f


def trained(critic):
    return [parameter for parameter in critic.parameters() if parameter.requires_grad]


def gradients(total, critic, **options):
    return torch.autograd.grad(total, trained(critic), materialize_grads=True, **options)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
