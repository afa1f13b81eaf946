"""`gradient_penalty` against the usual autograd recipe, on critics that try to trip it."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import relfast
from relfast import reference
from relfast.losses import twice
from tests.critics import CRITICS, IMAGES, around, setup
from tests.helpers import assert_near


def penalty_and_gradients(ops, critic, real, fake, kind, scale=-1.7, **options):
    torch.manual_seed(1)
    penalty = ops.gradient_penalty(critic, real, fake, kind=kind, **options)
    parameters = [p for p in critic.parameters() if p.requires_grad]
    return penalty.detach(), *torch.autograd.grad(penalty * scale, parameters, materialize_grads=True)


@pytest.mark.parametrize("kind", ["gp", "r2", "r1r2"])
@pytest.mark.parametrize("name", CRITICS)
def test_any_critic_gets_autograds_gradients_and_buffers(device, name, kind):
    critic, real, fake = setup(name, device)
    twin = copy.deepcopy(critic)
    actual = penalty_and_gradients(relfast, critic, real, fake, kind)
    torch.testing.assert_close(
        actual, penalty_and_gradients(reference, twin, real, fake, kind), rtol=1e-9, atol=1e-11
    )
    torch.testing.assert_close(critic.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["residual", "waveform", "pools, pads"])
def test_the_penaltys_gradient_can_be_differentiated_again(name):
    critic, real, fake = setup(name)
    parameters = list(critic.parameters())

    def second_derivatives(ops):
        penalty = ops.gradient_penalty(critic, real, fake, kind="r1r2")
        first = torch.autograd.grad(penalty, parameters, create_graph=True, materialize_grads=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), parameters, materialize_grads=True)

    torch.testing.assert_close(
        second_derivatives(relfast), second_derivatives(reference), rtol=1e-8, atol=1e-10
    )


def test_batch_norms_gradient_is_the_same_with_a_graph():
    critic, real, _ = setup("batch norm")
    penalty = relfast.gradient_penalty(critic, real, kind="r1")
    parameters = [*critic.first.parameters(), *critic.layers.parameters()]
    with_graph = torch.autograd.grad(penalty, parameters, create_graph=True)
    torch.testing.assert_close(with_graph, torch.autograd.grad(penalty, parameters))


def test_gradcheck_and_gradgradcheck():
    real = torch.randn(2, 2, 4, dtype=torch.float64)
    weights = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2, 2), (1, 3, 3))
    ]

    def penalty(first, second):
        return relfast.gradient_penalty(
            lambda x: F.conv1d(F.conv1d(x, first).relu(), second), real, kind="r1"
        )

    assert torch.autograd.gradcheck(penalty, weights)
    assert torch.autograd.gradgradcheck(penalty, weights)


@pytest.mark.parametrize("name", ["residual", "u-net", "waveform"])
def test_a_piecewise_linear_critic_costs_four_passes(name):
    class Count(TorchDispatchMode):
        passes = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.passes += op == torch.ops.aten.convolution.default
            self.passes += sum(args[-1][:2]) if op == torch.ops.aten.convolution_backward.default else 0
            return op(*args, **(kwargs or {}))

    critic, real, fake = setup(name)
    with Count() as count:
        relfast.gradient_penalty(critic, real, fake).backward()
    assert count.passes <= 4 * sum(isinstance(layer, nn.Conv1d | nn.Conv2d) for layer in critic.modules())


@pytest.mark.parametrize("ops", [relfast, reference])
def test_the_norm_is_over_a_whole_sample(ops):
    images = torch.randn(2, 5, 1, 2, 2)
    critic = lambda x: x.sum((1, 2, 3)) / 2  # noqa: E731
    assert [ops.gradient_penalty(critic, *images, kind=kind).item() for kind in ("gp", "r1", "r1r2")] == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("ops", [relfast, reference])
def test_each_sample_has_one_epsilon_of_its_own(ops):
    seen = []
    ops.gradient_penalty(
        lambda x: seen.append(x.detach()) or x.sum(), torch.ones(64, 3, 4), torch.zeros(64, 3, 4)
    )
    epsilon = seen[0][:, :1, :1]
    assert torch.equal(seen[0], epsilon.expand(64, 3, 4))
    assert len(epsilon.unique()) == 64
    assert 0 <= epsilon.min() < 0.1 < 0.9 < epsilon.max() <= 1


def test_a_flat_critic_has_penalty_1_and_zero_gradients():
    critic = nn.Linear(3, 1)
    nn.init.zeros_(critic.weight)
    penalty = relfast.gradient_penalty(critic, torch.randn(4, 3), torch.randn(4, 3))
    penalty.backward()
    assert (penalty.item(), critic.weight.grad.tolist(), critic.bias.grad.tolist()) == (1, [[0, 0, 0]], [0])


def test_labels_reach_the_critic_and_images_get_no_gradient():
    embedding, real = nn.Embedding(2, 3), torch.randn(2, 3, requires_grad=True)
    critic = lambda x, labels, *, gain: gain * (x * embedding(labels)).sum(1)  # noqa: E731
    relfast.gradient_penalty(
        critic, real, kind="r1", args=[torch.tensor([1, 1])], kwargs={"gain": 3}
    ).backward()
    torch.testing.assert_close(embedding.weight.grad, embedding.weight.detach() * torch.tensor([[0], [18]]))
    assert real.grad is None


def test_it_gives_a_value_under_no_grad():
    critic, real, _ = setup("residual")
    with torch.no_grad():
        value = relfast.gradient_penalty(critic, real, kind="r1")
    assert not value.requires_grad
    assert value.item() == pytest.approx(reference.gradient_penalty(critic, real, kind="r1").item())


@pytest.mark.parametrize("name", ["residual", "batch norm"])
def test_autocast_changes_the_gradients_only_by_rounding(device, name):
    critic, real, fake = setup(name, device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        actual = penalty_and_gradients(relfast, critic, real, fake, "r1")
    with torch.autocast(device.type, torch.bfloat16):
        expected = penalty_and_gradients(reference, critic, real, fake, "r1")
    assert actual[0].dtype == torch.float32
    assert_near(*(torch.cat([g.flatten() for g in result[1:]]) for result in (actual, expected)), 0.03)


def test_a_float16_loss_scale_does_not_leak_into_the_penalty(device):
    critic, real, fake = setup("transposed, dilated", device, torch.float32)
    results = []
    for scale in (4.0, 256.0):
        scaler, optimiser = (
            torch.amp.GradScaler(device.type, init_scale=scale),
            torch.optim.SGD(critic.parameters()),
        )
        critic.zero_grad()
        with torch.autocast(device.type, torch.float16):
            penalty = relfast.gradient_penalty(critic, real, fake, kind="r1r2")
        scaler.scale(penalty).backward()
        scaler.unscale_(optimiser)
        results.append((penalty.item(), critic.first.weight.grad.clone()))
    assert results[0][0] == results[1][0]
    assert_near(results[0][1], results[1][1], 2e-3)


@pytest.mark.parametrize(
    ("critic", "fake", "kind", "message"),
    [
        (lambda x: {"logits": x}, torch.ones(2, 3), "gp", "holds a dict.*every scale"),
        (lambda x: x.detach(), torch.ones(2, 3), "gp", "no gradient"),
        (torch.sum, None, "gp", "needs fake samples"),
        (torch.sum, torch.ones(1, 3), "gp", r"real is \[2, 3\] and fake is \[1, 3\]"),
        (torch.sum, torch.ones(2, 3), "r3", "unknown penalty"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(critic, fake, kind, message):
    with pytest.raises(ValueError, match=message):
        relfast.gradient_penalty(critic, torch.ones(2, 3), fake, kind)


class Sequence(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.first, self.layer, self.last, self.function = nn.Linear(3, 8), layer, nn.Linear(8, 1), function

    def forward(self, x):
        return self.last(self.function(self.layer, self.first(x)))


SEQUENCES = {
    "encoder": lambda: Sequence(
        nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), lambda f, x: f(x)
    ),
    "multi-head": lambda: Sequence(
        nn.MultiheadAttention(8, 2), lambda f, x: f(x, x, x, need_weights=False)[0]
    ),
    "dot product": lambda: Sequence(None, lambda _, x: F.scaled_dot_product_attention(*[x[:, None]] * 3)),
    "lstm": lambda: Sequence(nn.LSTM(8, 8), lambda f, x: f(x)[0]),
    "gru": lambda: Sequence(nn.GRU(8, 8), lambda f, x: f(x)[0]),
}


@pytest.mark.parametrize("ops", [relfast, reference])
@pytest.mark.parametrize("name", SEQUENCES)
def test_layers_whose_fused_kernels_have_no_second_derivative_are_penalised(device, ops, name):
    critic, real = SEQUENCES[name]().to(device), torch.randn(4, 5, 3, device=device, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        (g,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        expected = torch.autograd.grad(g.square().sum() / 4, critic.first.weight)
    actual = torch.autograd.grad(ops.gradient_penalty(critic, real, kind="r1"), critic.first.weight)
    torch.testing.assert_close(actual, expected)


def test_cudnn_is_off_for_recurrent_layers_alone():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(torch.backends.cudnn.enabled)
            return op(*args, **(kwargs or {}))

    x, state = torch.randn(2, 3, 4), torch.zeros(1, 3, 4)
    for layer, inputs, enabled in ((nn.GRU(4, 4), (x, state), False), (nn.Conv1d(3, 3, 1), (x,), True)):
        seen = set()
        with twice.RecurrentWithoutCudnn(), Seen():
            layer(*inputs)
        assert seen == {enabled}


@pytest.mark.parametrize("ops", [relfast, reference])
def test_overlapping_threads_leave_the_compiler_and_fused_attention_on(ops):
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    second_is_in, first_is_out = threading.Event(), threading.Event()

    def second_critic(x):
        second_is_in.set()
        first_is_out.wait(10)
        return x.sum()

    def first_critic(x):
        second.start()
        second_is_in.wait(10)
        return x.sum()

    second = threading.Thread(target=ops.gradient_penalty, args=(second_critic, torch.ones(2, 3), None, "r1"))
    ops.gradient_penalty(first_critic, torch.ones(2, 3), kind="r1")
    first_is_out.set()
    second.join()
    torch.compiler.reset()
    compiled(torch.ones(1))
    assert len(graphs) == 1
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("ops", [relfast, reference])
def test_a_first_operation_in_place_leaves_the_batch_unchanged(ops):
    real = torch.ones(2, 3)
    assert ops.gradient_penalty(lambda x: x.mul_(2).sub_(1).sum(1), real, kind="r1").item() == pytest.approx(
        12
    )
    assert torch.equal(real, torch.ones(2, 3))


@pytest.mark.parametrize("ops", [relfast, reference])
@pytest.mark.parametrize("called_in", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("made_in", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("kind", "expected"), [("gp", 25), ("r1r2", 72)])
def test_tensors_and_calls_of_any_grad_mode_give_the_penalty(ops, made_in, called_in, kind, expected):
    embedding = nn.Embedding.from_pretrained(torch.ones(2, 4), freeze=False)
    critic = lambda x, labels, *, gain: (x * embedding(labels) * gain["of"]).sum(1)  # noqa: E731
    with made_in():
        real, fake = torch.randn(2, 2, 4)
        options = {"args": [torch.tensor([0, 1])], "kwargs": {"gain": {"of": torch.tensor(3.0)}}}
    with called_in():
        penalty = ops.gradient_penalty(critic, real, fake, kind, **options)
    assert penalty.item() == pytest.approx(expected)
    assert penalty.requires_grad == (called_in is torch.enable_grad)


@pytest.mark.parametrize("ops", [relfast, reference])
def test_the_penalty_is_on_the_sum_of_every_scale(ops):
    critic = lambda x: [x.sum(1), (2 * x, [4 * x[:, :1]])]  # noqa: E731
    assert ops.gradient_penalty(critic, torch.ones(5, 2), kind="r1").item() == pytest.approx(7**2 + 3**2)


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(4), nn.BatchNorm2d(4, affine=False)], ids=str)
def test_a_norm_with_no_weight_meets_what_cudas_kernel_needs(norm):
    class Cuda(TorchDispatchMode):
        """ATen/native/cuda/Normalization.cuh makes both gradients with `empty_like(weight)`."""

        sums = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op == torch.ops.aten.native_batch_norm_backward.default and any(args[-1][1:]):
                assert args[2] is not None
                self.sums += 1
            return op(*args, **(kwargs or {}))

    with Cuda() as cuda:
        relfast.gradient_penalty(around(norm), torch.randn(IMAGES), kind="r1").backward()
    assert cuda.sums
