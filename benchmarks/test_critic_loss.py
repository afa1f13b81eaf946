"""A critic's whole update (forward, loss, penalty, backward) beside the same in one-pass autograd."""

import pytest
import torch
import torch.nn.functional as F

import relfast
from benchmarks import foreign_critics as critics
from benchmarks.memory import peak_bytes
from benchmarks.stock import MODES, graphed

# For each size, the critic's arguments and the shape of a batch.
CRITICS = {
    "r3gan": (critics.Bottlenecks, [(32, 16), (8, 3, 16, 16)], [(96, 32), (16, 3, 32, 32)]),
    "residual": (critics.residual, [(16,), (8, 3, 32, 32)], [(32,), (8, 3, 64, 64)]),
    "stylegan2": (critics.Deviation, [(16, 32), (8, 3, 32, 32)], [(32, 64), (8, 3, 64, 64)]),
    "u-net": (critics.UNet, [(16,), (4, 3, 32, 32)], [(32,), (4, 3, 64, 64)]),
    "scales": (critics.Scales, [(8,), (4, 1, 2048)], [(16,), (4, 1, 8192)]),
    "batch-norm": (critics.batch_norm, [(16, 32), (8, 3, 32, 32)], [(32, 64), (16, 3, 64, 64)]),
    "smooth": (critics.smooth, [(64,), (32, 64)], [(512,), (256, 512)]),
}
PENALTY_WEIGHT = 0.3


def scales(logits):
    return logits if isinstance(logits, list) else [logits]


def with_relfast(critic, real, fake, args, kind, autocast):
    with autocast:
        out = relfast.critic_loss(
            critic, real, fake, f"rsgan-{kind}", penalty_weight=PENALTY_WEIGHT, args=args
        )
    out.total.backward()


def with_autograd(critic, real, fake, args, kind, autocast):
    """One pass of each batch serves both terms, and no gradient is computed that is not needed."""
    batches = [real.detach().requires_grad_("r1" in kind), fake.detach().requires_grad_("r2" in kind)]
    if kind == "gp":
        mix = torch.rand(len(real), *[1] * (real.ndim - 1), device=real.device)
        batches.append((mix * real + (1 - mix) * fake).requires_grad_())
    with autocast:
        logits = [scales(critic(x, *args)) for x in batches]
        total = sum(F.softplus(f - r).mean() for r, f in zip(*logits[:2], strict=True)) / len(logits[0])
    for x, y in zip(batches, logits, strict=True):
        if x.requires_grad:
            (g,) = torch.autograd.grad(y, x, [torch.ones_like(scale) for scale in y], create_graph=True)
            if kind == "gp":
                total = total + PENALTY_WEIGHT * (g.flatten(1).norm(dim=1) - 1).square().mean()
            else:
                total = total + g.square().sum() * (PENALTY_WEIGHT / 2 / len(g))
    total.backward(inputs=list(critic.parameters()))


def update(way, name, size, kind, precision, device):
    """A function that makes one update's gradients, and returns them."""
    torch.manual_seed(0)
    make, *sizes = CRITICS[name]
    arguments, shape = sizes[size == "large"]
    dtype = torch.float64 if precision == "fp64" else torch.float32
    critic, (real, fake) = make(*arguments).to(device, dtype), torch.randn(2, *shape).to(device, dtype)
    args = [torch.randint(10, shape[:1], device=device)] if name == "r3gan" else []
    autocast, parameters = (
        torch.autocast(device.type, torch.bfloat16, precision == "bf16"),
        list(critic.parameters()),
    )

    def run():
        for parameter in parameters:
            parameter.grad = None
        way(critic, real, fake, args, kind, autocast)
        return [parameter.grad for parameter in parameters]

    return run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", CRITICS)
@pytest.mark.parametrize("kind", ["r1r2", "r1", "gp"])
def test_critic_loss(race, device, kind, name, size, precision, mode):
    ways = {"relfast": with_relfast, "autograd": with_autograd}
    if (size, precision) == ("small", "fp32"):
        exact = [update(way, name, size, kind, "fp64", device)() for way in ways.values()]
        torch.testing.assert_close(*exact, rtol=1e-9, atol=1e-9)
    makers = {key: lambda w=way: update(w, name, size, kind, precision, device) for key, way in ways.items()}
    peaks = {key: peak_bytes(make, device) for key, make in makers.items()}
    contestants = {key: graphed(make()) if mode else make() for key, make in makers.items()}
    facts = {"peak_bytes": peaks, "summary": (f"{name}, {size}", f"`-{kind}` {precision}{mode}")}
    case, seconds = f"{name}, {size}, {precision}{mode}", 2 if size == "large" else 1
    race(f"critic_loss with rsgan-{kind}", case, contestants, seconds, **facts)
