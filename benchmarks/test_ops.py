"""Each op, forward and backward from Python, beside the same formula in eager and compiled PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

import relfast
from benchmarks import foreign_critics
from benchmarks.stock import MODES, graphed
from relfast.engine import muon
from relfast.ops import augment, convolutions, matrices, plain_augment, winograd

# Written out, so that the baselines pay for none of relfast.reference's checks.
FORMULAS = {
    "rasgan": lambda r, f: F.softplus(f.mean() - r).mean() + F.softplus(f - r.mean()).mean(),
    "ralsgan": lambda r, f: (r - (f.mean() + 1)).square().mean() + (f - (r.mean() - 1)).square().mean(),
    "rahinge": lambda r, f: F.relu((1 + f.mean()) - r).mean() + F.relu(f + (1 - r.mean())).mean(),
    "rsgan": lambda r, f: F.softplus(f - r).mean(),
    "rlsgan": lambda r, f: (r - f - 1).square().mean(),
    "rhinge": lambda r, f: F.relu(1 - r + f).mean(),
    "sgan": lambda r, f: F.softplus(-r).mean() + F.softplus(f).mean(),
    "lsgan": lambda r, f: (r - 1).square().mean() + f.square().mean(),
    "hinge": lambda r, f: F.relu(1 - r).mean() + F.relu(1 + f).mean(),
    "wgan": lambda r, f: f.mean() - r.mean(),
}
GENERATOR_FORMULAS = {
    "sgan": lambda f: F.softplus(-f).mean(),
    "lsgan": lambda f: (f - 1).square().mean(),
    "hinge": lambda f: -f.mean(),
}
SIZES = [32, 30_000, 1_000_000, 50_000_000]


def race_op(race, table, case, ours, formula, inputs):
    torch.compiler.reset()
    functions = {"relfast": ours, "eager": formula, "compiled": torch.compile(formula, dynamic=False)}
    inputs = [x.requires_grad_() for x in inputs]
    torch.testing.assert_close(ours(*inputs), formula(*inputs), rtol=1e-2, atol=1e-3)
    calls = {name: lambda f=f: torch.autograd.grad(f(*inputs), inputs) for name, f in functions.items()}
    race(
        table, case, {name: graphed(call) for name, call in calls.items()} if "graph" in case else calls, 0.5
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", FORMULAS)
def test_discriminator_loss(race, device, name, size, mode):
    ours = lambda r, f: relfast.discriminator_loss(r, f, name)  # noqa: E731
    logits = [torch.randn(size, device=device) for _ in range(2)]
    race_op(race, "Losses", f"{name} {size:,}{mode}", ours, FORMULAS[name], logits)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", GENERATOR_FORMULAS)
def test_generator_loss(race, device, name, size):
    ours = lambda f: relfast.generator_loss(None, f, name)  # noqa: E731
    race_op(
        race,
        "Losses",
        f"{name}, generator {size:,}",
        ours,
        GENERATOR_FORMULAS[name],
        [torch.randn(size, device=device)],
    )


def norm_penalty(g):
    return (torch.linalg.vector_norm(g.flatten(1), dim=1) - 1).square().mean()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("side", [32, 64, 256])
def test_norm_penalty(race, device, side, mode):
    g = torch.randn(32, 3, side, side, device=device)
    race_op(
        race, "Norm penalty", f"32×3×{side}×{side}{mode}", relfast.gradient_norm_penalty, norm_penalty, [g]
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("side", [32, 256])
def test_augmentation(race, device, side, mode):
    x = torch.randn(16, 3, side, side, device=device).contiguous(memory_format=torch.channels_last)
    uniforms = torch.rand(len(x), plain_augment.UNIFORMS, device=device)
    ours, plain = (
        lambda x, op=op: op.augmented(x, uniforms, plain_augment.KINDS, x.dtype).sum()
        for op in (augment, plain_augment)
    )
    race_op(race, "Augmentation", f"16×3×{side}×{side}{mode}", ours, plain, [x])


@pytest.mark.parametrize("mode", MODES)
def test_optimiser(race, device, mode):
    """The kernels around Muon's products, on the matrices of the default generator at 32 px."""
    shapes = [(128, 2048), (128, 1024), (64, 512), (32, 48)]
    layout = matrices.Layout(448, shapes, muon.groups(shapes, device), device)
    gradient, weights = torch.randn(2, 448 + sum(map(math.prod, shapes)), device=device)
    slots = torch.zeros(layout.slots, dtype=torch.bfloat16, device=device)
    skipped, lr = torch.zeros(2, device=device)
    calls = {
        "relfast": lambda: (layout.gather(gradient, slots, skipped), layout.descend(weights, slots, lr)),
        "eager": lambda: (
            layout.plain_gather(gradient, slots, skipped),
            layout.plain_descend(weights, slots, lr),
        ),
    }
    race("Around Muon", f"4 matrices{mode}", {k: graphed(f) if mode else f for k, f in calls.items()}, 0.5)


# Images, inputs, outputs, the input's side and the stride: three of the photo recipe's, and two of `fast`'s.
LAYERS = [
    (16, 64, 64, 32, 1),
    (16, 128, 128, 16, 1),
    (16, 256, 256, 8, 1),
    (96, 32, 64, 16, 2),
    (96, 64, 128, 8, 2),
]


@pytest.mark.parametrize(("images", "inputs", "outputs", "side", "stride"), LAYERS)
def test_convolution(race, device, images, inputs, outputs, side, stride):
    """The result, and the gradients of the input and the weight."""
    if device.type != "cpu" or not winograd.available():
        pytest.skip("these kernels are for a CPU with AVX2")
    x, weight = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
        for shape in ((images, inputs, side, side), (outputs, inputs, stride + 2, stride + 2))
    )

    def passes():
        y = torch.conv2d(x, weight, None, stride, 1)
        torch.autograd.grad(y, [x, weight], y)

    case = f"{images}×{inputs}×{side}×{side} to {outputs}, stride {stride}"
    race("A convolution in fp32", case, {"relfast": convolutions.faster()(passes), "eager": passes})


CRITICS = {
    "residual": (lambda: foreign_critics.residual(32), (32, 3, 32, 32)),
    "u-net": (lambda: foreign_critics.UNet(32), (4, 3, 64, 64)),
    "waveform": (lambda: foreign_critics.waveform(16), (8, 1, 8192)),
    "smooth": (lambda: foreign_critics.smooth(512), (256, 512)),
}


@pytest.mark.parametrize("name", CRITICS)
def test_gradient_penalty(race, device, name):
    make, shape = CRITICS[name]
    critic, (real, fake) = make().to(device), torch.randn(2, *shape, device=device)

    def usual():
        mix = torch.rand(len(real), *[1] * (real.ndim - 1), device=device)
        x = torch.lerp(fake, real, mix).requires_grad_()
        return norm_penalty(torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0])

    penalties = {"relfast": lambda: relfast.gradient_penalty(critic, real, fake), "autograd": usual}
    calls = {name: lambda f=f: (critic.zero_grad(), f().backward()) for name, f in penalties.items()}
    race("gradient_penalty", name, calls, seconds=4)
