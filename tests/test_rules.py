"""Each rule of the closed form, alone and in random compositions, against autograd in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import relfast
from relfast import reference
from relfast.ops import cpu_rules, extension, private, rules
from relfast.ops.critic_pass import CriticPass, Traits, examine
from relfast.ops.graph import Graph
from tests.critics import as_if_large, assert_equal, by_hand, gradients, setup, trained
from tests.helpers import TOLERANCES, assert_near

N = 4  # Also the channels, the height and the width, so that a mistaken dimension raises no error.
WAVE = torch.arange(float(N**4), dtype=torch.float64).sin().view(N, N, N, N)
CLASSES = torch.tensor([2, 0, 1, 2])


def resized(mode, size, **options):
    return lambda x, p: F.interpolate(
        F.interpolate(x, size, mode=mode, **options), x.shape[2:], mode=mode, **options
    )


def in_1d(stage):
    return lambda x, p: stage(x.flatten(2), p).reshape(x.shape)


def in_3d(stage):
    return lambda x, p: stage(x[:, None], p)[:, 0]


def padded(mode, dimensions):
    return lambda x, p: F.pad(x, (1, 0) * dimensions, mode)[(..., *[slice(-1)] * dimensions)]


def large(x):
    return F.interpolate(x, scale_factor=2) * WAVE.repeat(1, 1, 2, 2)[0]


# Each maps a batch to one of the same shape. `p` is a parameter of that shape.
APART = {
    "convolution": lambda x, p: F.conv2d(x, p[..., :3, :3], p[0, 0, 0] * 2, padding=1),
    "transposed": lambda x, p: F.conv_transpose2d(x, p[:, :2], None, 2, 1, groups=2)[..., ::2, 1::2],
    "fixed filter": lambda x, p: F.conv2d(x.reshape(-1, 1, N, N), WAVE[:1, :1, :3, :3], padding=1).view(
        x.shape
    ),
    "linear": lambda x, p: F.linear(x, p[0, 0], p[1, 1, 1]),
    "matrix": lambda x, p: x @ p[0, 0],
    "vector": lambda x, p: x + (x @ p[0, 0, 0])[..., None],
    "einsum": lambda x, p: x + torch.einsum("nchw,nchw->n", p, x).view(-1, 1, 1, 1) / 9,
    "global pool": lambda x, p: x + F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1),
    "extremes": lambda x, p: (
        x.relu().amax((2, -1), True) - x.amin(1, True) + x.max(1)[0][:, None] + x.min(-1, True)[0]
    ),
    "roll": lambda x, p: x.roll((1, -1), (1, -2)),
    "squeezes in place": lambda x, p: (x * 2).unsqueeze_(1).squeeze_(1).unsqueeze_(2).squeeze_(),
    "frozen matrix": lambda x, p: x @ WAVE[0, 0],
    "batched matrices": lambda x, p: p[0, 0].expand(len(x), N, N).bmm(x[:, 0]).bmm(p[:, 1])[:, None] + x,
    "gains": lambda x, p: 0.7 * (p[0, :, :1, :1] * x) / 3,
    "gain in place": lambda x, p: (x + 1).mul_(p[0]).add_(p[1]),
    "projection": lambda x, p: x * p[CLASSES] + p,
    "broadcast gain": lambda x, p: x.mean(1, keepdim=True) * p[:1],
    "broadcast bias": lambda x, p: p[0] + x.sum((-1, -2), keepdim=True),
    "quotient": lambda x, p: x / (WAVE + 2),
    "differences": lambda x, p: torch.sub(1 - x, -x.flip(-1), alpha=2) + (WAVE - x),
    "relu": lambda x, p: x.relu(),
    "leaky": lambda x, p: F.leaky_relu_(F.leaky_relu(x, 0.3) - 0.1, 0.2),
    "prelu": lambda x, p: F.prelu(x, p[0, 0, 0]),
    "clamps": lambda x, p: x.clamp(-1, 1) + F.relu6(x) + x.clamp_min(0.1) + x.clamp_max(0.2) + x.abs(),
    "thresholds": lambda x, p: F.threshold(x, 0.1, 2) + F.threshold_(x * 2, 0.3, 1),
    "choices": lambda x, p: (
        torch.where(x > 0, x, 0.2 * x).masked_fill(WAVE > 0.5, 1) + x.maximum(-x).minimum(WAVE)
    ),
    "dropout": lambda x, p: F.dropout(x, 0.3) + torch.native_dropout(x, 0.3, True)[0],
    "permutations": lambda x, p: x.permute(0, -1, 1, 2).transpose(-1, 1).contiguous(),
    "squeezes": lambda x, p: x[:, None, None, None].squeeze(1).squeeze((1, 2)),
    "copies": lambda x, p: x[:, :1].expand(-1, N, -1, -1) + x[:, -2:].repeat(1, 2, 1, 1),
    "concatenations": lambda x, p: (
        torch.cat([x[:, 1:], 2 * x[:, :1]], -3) + torch.stack([x, x.relu()], 1).sum(1)
    ),
    "a label's map": lambda x, p: torch.cat([WAVE[:, :1], x[:, :1], WAVE[:, :1], x[:, 3:]], 1),
    "parts": lambda x, p: (
        torch.cat([x.chunk(2, 1)[1], x.split([1, 2, 1], 1)[1]], 1) + x.unbind(-1)[2][..., None]
    ),
    "windows": lambda x, p: x.repeat(1, 1, 1, 2)[..., 1:].unfold(-1, N, 1).mean(-1),
    "gather": lambda x, p: x.gather(1, WAVE.argsort(1)),
    "constant padding": lambda x, p: F.pad(x, (1, -1, -2, 2), value=3),
    **{f"{mode} 2d": padded(mode, 2) for mode in ("reflect", "replicate")},
    **{f"{mode} 1d": in_1d(padded(mode, 1)) for mode in ("reflect", "replicate")},
    **{f"{mode} 3d": in_3d(padded(mode, 3)) for mode in ("reflect", "replicate")},
    "average pools": lambda x, p: (
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) + F.avg_pool2d(large(x), 2)
    ),
    "max pools": lambda x, p: F.max_pool2d(x, 3, 1, 1) + F.adaptive_max_pool2d(large(x), N),
    "adaptive pool": lambda x, p: F.adaptive_avg_pool2d(large(x)[..., 1:], N),
    "average pools 3d": in_3d(lambda x, p: F.adaptive_avg_pool3d(F.avg_pool3d(x, 2, 1, 1), N)),
    "max pools 3d": in_3d(lambda x, p: F.adaptive_max_pool3d(F.max_pool3d(x, 2, 1, 1), N)),
    "shuffles": lambda x, p: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(2), 2),
    **{mode: resized(mode, (7, 9)) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")},
    **{f"{mode}, antialiased": resized(mode, 3, antialias=True) for mode in ("bilinear", "bicubic")},
    "corners": resized("bilinear", 6, align_corners=True),
    "a scale factor": lambda x, p: F.interpolate(x, scale_factor=1.2, mode="bilinear"),
    **{f"{mode} 1d": in_1d(resized(mode, 9)) for mode in ("nearest", "linear")},
    **{f"{mode} 3d": in_3d(resized(mode, 5)) for mode in ("nearest", "trilinear")},
}
MIXING = {
    "batch mean": lambda x, p: x - x.mean(0) + x.sum(-4, keepdim=True),
    "whole mean": lambda x, p: x - x.mean() + x.sum() / 99,
    "transposition": lambda x, p: x.transpose(0, 1) + x.flatten(0, 2).t().reshape(x.shape),
    "permutation": lambda x, p: x.permute(1, 0, 2, 3),
    "flip": lambda x, p: x.flip(0),
    "flat roll": lambda x, p: x.roll(3),
    "batch extremes": lambda x, p: x + x.amax(0) + x.amin(),
    "restrided mean": lambda x, p: (
        x + x.transpose(0, 1).mean((2, 3), True).as_strided_((N, N, 1, 1), (N, 1, N, N))
    ),
    "rotation": lambda x, p: torch.cat([x[1:], x[:1]]),
    "one sample": lambda x, p: x + x[1],
    "a broadcast sample": lambda x, p: x[:1] * p,
    "a broadcast plane": lambda x, p: x + x[:, 0],
    "a stack": lambda x, p: torch.stack(x.unbind(1)),
    "halves": lambda x, p: x.chunk(2)[1].repeat(2, 1, 1, 1),
    "padded batch": lambda x, p: F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1)),
    "indices": lambda x, p: x[CLASSES],
    "gathered samples": lambda x, p: x.gather(0, WAVE.argsort(0)),
    "merged samples": lambda x, p: F.conv2d(
        x.reshape(2, 2 * N, N, N), p.repeat(2, 2, 1, 1)[..., :1, :1]
    ).reshape(x.shape),
}
CURVED = {
    "tanh": lambda x, p: x.tanh(),
    "square": lambda x, p: x * x.flip(1) / 4,
    "batch norm": lambda x, p: F.batch_norm(x, None, None, p[0, 0, 0], training=True),
    "deviation": lambda x, p: x + (x.var(0) + 0.1).sqrt(),
    "a learnt divisor": lambda x, p: x / (p.square() + 1),
    "a subtracted bias": lambda x, p: x - p[0],
    "a learnt token": lambda x, p: torch.cat([p[:, :1], x[:, 1:]], 1),
    "complex": lambda x, p: (x * (1 + 2j) * (WAVE + 1j)).real,
    "new strides": lambda x, p: x + x.mean((2, 3), True).as_strided((N, N, 1, 1), (1, N, 1, 1)),
    "a spectrum": lambda x, p: torch.fft.fft(x).abs(),
    "a reciprocal": lambda x, p: WAVE / (x.abs() + 1),
}
STAGES = APART | MIXING | CURVED
SIZED = ("batched matrices", "einsum", "differences", "gather")  # They hold constants for a batch of just N.


class Composition(nn.Module):
    """The stages in turn, between two layers. Each may have a skip connection, and a head of its own."""

    def __init__(self, stages, skips=(), heads=(), patches=False):
        super().__init__()
        self.stages, self.skips, self.heads, self.patches = stages, skips, heads, patches
        self.first, self.last = nn.Conv2d(N, N, 3, padding=1), nn.Conv2d(N, 1, 3 if patches else N)
        self.weights = nn.ParameterList(torch.randn(N, N, N, N) / 3 for _ in range(2))
        self.double()

    def forward(self, x):
        x, logits = self.first(x), []
        for index, stage in enumerate(self.stages):
            y = stage(x, self.weights[index % 2])
            x = x + y if index in self.skips else y
            if index in self.heads:
                logits.append(self.last(x))
        return [*logits, self.last(F.leaky_relu(x + 0.01, 0.5))]


def assert_like_autograd(critic, kind="r1r2", seed=0):
    real, fake = torch.randn(2, N, N, N, N, dtype=torch.float64)
    torch.manual_seed(seed)
    out = relfast.critic_loss(critic, real, fake, f"rasgan-{kind}", penalty_weight=0.7)
    torch.manual_seed(seed)
    expected, *_ = by_hand(critic, real, fake, kind, 0.7)
    assert_equal(out.total, expected)
    assert_equal(gradients(out.total * -1.3, critic), gradients(expected * -1.3, critic))
    return out


@pytest.mark.parametrize("name", APART)
def test_an_operation_that_keeps_samples_apart_has_the_closed_form(name):
    assert assert_like_autograd(Composition([APART[name]])).method == "closed form"
    with_patches = assert_like_autograd(Composition([APART[name]], patches=True))
    assert (with_patches.method, with_patches.obstacle) == (
        "closed form with two backward passes",
        "several logits for each sample",
    )


@pytest.mark.parametrize("name", MIXING)
def test_an_operation_that_mixes_samples_costs_a_second_backward_pass(name):
    assert assert_like_autograd(Composition([MIXING[name]])).method == "closed form with two backward passes"


@pytest.mark.parametrize("name", CURVED)
def test_an_operation_with_no_rule_is_left_to_autograd(name):
    assert assert_like_autograd(Composition([CURVED[name]])).method == "layer by layer"


@pytest.mark.parametrize("curved", [False, True])
def test_warps_and_hard_sigmoids_need_no_second_derivative_from_torch(curved):
    grid = WAVE[..., :2].clamp(-0.9, 0.9)
    matrix = F.grid_sample(
        torch.eye(N * N).view(1, -1, N, N).double().expand(N, -1, -1, -1), grid, align_corners=True
    )
    ends = [CURVED["tanh"]] if curved else []
    critic = Composition([lambda x, p: F.hardsigmoid(4 * F.grid_sample(x, grid, align_corners=True)), *ends])
    real, fake = torch.randn(2, N, N, N, N, dtype=torch.float64)
    actual = gradients(relfast.critic_loss(critic, real, fake, "rasgan-r1", penalty_weight=1).total, critic)
    critic.stages[0] = lambda x, p: F.relu6(4 * (x.flatten(2) @ matrix.flatten(2)).view(x.shape) + 3) / 6
    # Torch's kernel has the slope of 1/6 in float32.
    torch.testing.assert_close(
        actual, gradients(by_hand(critic, real, fake, "r1", 1)[0], critic), rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("seed", range(150))
def test_a_random_composition_gets_autograds_gradients(seed, monkeypatch):
    if seed % 5:
        as_if_large(monkeypatch)
    draw = random.Random(seed)
    stages = [*APART.values(), *(MIXING.values() if seed % 2 else []), *(CURVED.values() if seed % 3 else [])]
    some = lambda: [index for index in range(6) if draw.random() < 0.2]  # noqa: E731
    critic = Composition(draw.choices(stages, k=draw.randint(2, 6)), some(), some(), draw.random() < 0.3)
    for parameter in list(critic.parameters())[:-2]:
        parameter.requires_grad_(draw.random() < 0.8)
    assert_like_autograd(critic, draw.choice(["gp", "r1", "r2", "r1r2"]), seed)


@pytest.mark.parametrize("kind", ["", "gp", "r1", "r2", "r1r2"])
@pytest.mark.parametrize("name", [name for name in STAGES if name != "dropout"])
def test_the_trainers_two_phases_get_autograds_gradients(name, kind):
    critic, (real, fake) = Composition([STAGES[name]]), torch.randn(2, N, N, N, N, dtype=torch.float64)
    traits = Traits() if name in SIZED else examine(critic, real)
    assert not traits.one_batch or name in APART
    torch.manual_seed(1)
    mix = torch.rand(N)
    forward = CriticPass(critic, real, fake, penalty=kind or None, mix=mix, traits=traits, one_pass=True)
    r, f = forward.real[0].detach().requires_grad_(), forward.fake[0].detach().requires_grad_()
    of_logits = torch.stack(torch.autograd.grad(reference.discriminator_loss(r, f), (r, f)))
    of_fakes, scale = torch.randn_like(f), torch.tensor(0.7 if kind == "gp" else 0.35, dtype=torch.float64)
    found = forward.gradients(trained(critic), [of_logits], scale, [of_fakes])
    torch.manual_seed(1)
    assert_equal(found.parameters, gradients(by_hand(critic, real, fake, kind, 0.7)[0], critic))
    assert_equal(found.fake, torch.autograd.grad(critic(fake.requires_grad_()), fake, [of_fakes])[0])


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (APART["fixed filter"], True),
        (APART["max pools"], True),
        (lambda x, p: x - x.detach().mean(0), False),
        (APART["dropout"], False),
    ],
)
def test_batches_are_joined_only_if_no_sample_affects_another(stage, expected):
    assert examine(Composition([stage]), WAVE).one_batch == expected


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("one_batch", [True, False])
def test_the_two_phases_report_their_share_of_the_penalty_and_the_norm(fused, one_batch, monkeypatch):
    assert extension.available("cpu")
    monkeypatch.setattr(extension, "available", lambda _: fused)
    weight, (real, fake) = torch.tensor([3.0, 4], requires_grad=True), torch.randn(2, 5, 2)
    forward = CriticPass(
        lambda x: (x * weight).sum(1), real, fake, penalty="r1r2", traits=Traits(one_batch, False)
    )
    found = forward.gradients([weight], [torch.zeros(2, 5)], torch.tensor(2.0), share=0.25)
    assert [found.penalty.item(), found.norm.item()] == pytest.approx([50 / 4, 5 / 4])
    assert found.parameters[0].tolist() == pytest.approx([6, 8])


def test_a_hook_that_appears_after_the_critic_was_examined_costs_only_speed():
    critic, (real, fake) = Composition([APART["relu"]]), torch.randn(2, N, N, N, N, dtype=torch.float64)
    traits = examine(critic, real)
    critic.first.register_forward_hook(lambda _, __, z: z.register_hook(lambda g: 2 * g) and None)
    forward = CriticPass(critic, real, fake, penalty="r1", traits=traits)
    found = forward.gradients(trained(critic), [real.new_zeros(2, N, 1, 1, 1)], real.new_ones(()))
    assert traits.one_batch
    assert_equal(found.parameters, gradients(reference.gradient_penalty(critic, real, kind="r1"), critic))


def test_a_critic_that_writes_to_its_input_is_given_copies():
    critic, real, fake = lambda x: x.mul_(2).sum(1), torch.ones(2, 3), torch.ones(2, 3)
    forward = CriticPass(critic, real, fake, penalty="r1", traits=examine(critic, real))
    assert [x.sum().item() for x in (*forward.real, *forward.fake, real, fake)] == [12, 12, 6, 6]


@pytest.mark.parametrize("name", ["two heads", "frozen backbone", "minibatch deviation", "square"])
def test_the_two_phases_can_be_traced_for_any_critic(name):
    critic, real, fake = setup(name)
    traits = examine(critic, real)

    def update(real, fake, scale):
        forward = CriticPass(critic, real, fake, penalty="r1r2", traits=traits)
        r, f = ([y.detach().requires_grad_() for y in side] for side in (forward.real, forward.fake))
        found = torch.autograd.grad(reference.discriminator_loss(r, f), r + f)
        of_logits = [torch.stack(pair) for pair in zip(found, found[len(r) :], strict=False)]
        return forward.gradients(trained(critic), of_logits, scale).parameters

    traced = make_fx(update)(torch.randn_like(real), torch.randn_like(fake), torch.ones_like(real.sum()))
    with torch.no_grad():
        actual = traced(real, fake, torch.full_like(real.sum(), 0.35))
    assert_equal(actual, gradients(by_hand(critic, real, fake, "r1r2", 0.7)[0], critic))


def convolution(shape, weight, **options):
    return shape, weight, lambda x, w: (F.conv1d if x.ndim == 3 else F.conv2d)(x, w, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "weight", "function"),
    [
        convolution((2, 8, 64), (4, 4, 41), stride=4, padding=20, groups=2),
        convolution((2, 8, 67), (6, 4, 4), stride=4, groups=2),
        convolution((2, 16, 21), (4, 8, 1), stride=2, padding=3, groups=2),
        convolution((6, 1, 9, 8), (1, 1, 4, 3), stride=2, padding=1),
        convolution((2, 3, 9, 8), (3, 1, 4, 4), stride=(1, 3), dilation=2, padding=1, groups=3),
        convolution((2, 3, 6, 10), (5, 3, 4, 4), stride=2, padding=1),
        ((2, 3, 5, 1), (), lambda x, _: F.interpolate(x, scale_factor=2, mode="bilinear")),
        ((2, 3, 4, 7), (), lambda x, _: F.interpolate(x, (8, 14), mode="bilinear")),
    ],
)
def test_an_operation_that_is_recast_for_the_cpu_stays_the_same(shape, weight, function, dtype, monkeypatch):
    as_if_large(monkeypatch)
    x, w = (torch.randn(size).to(dtype).requires_grad_() for size in (shape, weight))
    if weight == (5, 3, 4, 4):
        x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    y = function(x, w)
    rule, delta = rules.rule_for(Graph([y], x).outputs[0]), torch.randn_like(y)
    if shape != (2, 3, 9, 8) or dtype == torch.bfloat16:
        assert type(rule).__module__ == cpu_rules.__name__
    wide = function(x.double(), w.double())
    of_x, of_w = torch.autograd.grad(wide, (x, w), delta.double(), allow_unused=True)
    assert_near(rule.tangent(w, x), wide, TOLERANCES[dtype])
    assert_near(rule.input_gradients(delta)[0], of_x, TOLERANCES[dtype])
    if weight:
        assert_near(rule.weight_gradient(w, x, delta), of_w, TOLERANCES[dtype])


def test_every_rule_is_tried_above():
    x = WAVE.clone().requires_grad_()
    graph = Graph([stage(x, WAVE.clone().requires_grad_()) for stage in STAGES.values()], x)
    tried = {rule.name for rule in map(rules.rule_for, graph.operations) if rule}
    assert set(rules.RULES) - tried == {"hardsigmoid", "grid_sampler_2d"}


def test_torch_still_has_each_private_name():
    missing = []
    for name, recorded in private.NODES.items():
        kind = getattr(torch._C._functions, name, None)
        fields = (*recorded.tensors, *recorded.settings)
        missing += [name] if kind is None else [f"{name}.{f}" for f in fields if not hasattr(kind, f)]
    x = torch.ones(1, requires_grad=True)
    node = x.relu().grad_fn
    names = [
        (torch.autograd, ["_get_sequence_nr", "_is_checkpoint_valid"]),
        (torch._C._autograd, ["_get_current_graph_task_keep_graph"]),
        (torch.utils.hooks.RemovableHandle, ["next_id"]),
        (x, ["_backward_hooks"]),
        (node, ["_sequence_nr", "_input_metadata", "_raw_saved_result"]),
        (getattr(node, "_raw_saved_result", None), ["unpack_hook"]),
        (getattr(node, "_input_metadata", [None])[0], ["shape", "dtype", "device"]),
        (node.next_functions[0][0], ["variable"]),
    ]
    assert missing + [name for owner, wanted in names for name in wanted if not hasattr(owner, name)] == []
