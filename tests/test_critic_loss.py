"""`critic_loss` against the update written out in plain autograd."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import relfast
from benchmarks import foreign_critics
from relfast import reference
from tests.critics import (
    CRITICS,
    Around,
    Pooled,
    as_if_large,
    assert_equal,
    by_hand,
    gradients,
    norms,
    setup,
    trained,
)
from tests.helpers import assert_near

BOTH = pytest.mark.parametrize("ops", [relfast, reference], ids=["fused", "reference"])
# One for each method.
SOME = pytest.mark.parametrize("name", ["residual", "u-net", "minibatch deviation", "frozen backbone"])


def update(critic, real, fake, kind="r1r2", ops=relfast, **options):
    return ops.critic_loss(
        critic, real, fake, f"rasgan-{kind}" if kind else "rasgan", penalty_weight=0.3, **options
    )


def fixed(name):
    """In eval mode, where spectral norm does not move between calls."""
    critic, real, fake = setup(name)
    return critic.eval(), real, fake


@pytest.mark.parametrize("pooled", [False, True], ids=["as it is", "pooled, as if large"])
@pytest.mark.parametrize("kind", ["", "gp", "r1", "r1r2"])
@pytest.mark.parametrize("name", CRITICS)
def test_any_critic_gets_autograds_gradients_and_buffers(device, name, kind, pooled, monkeypatch):
    critic, real, fake = setup(name, device)
    if pooled:
        critic = Pooled(critic)
        as_if_large(monkeypatch)
    twin = copy.deepcopy(critic)
    torch.manual_seed(1)
    out = update(critic, real, fake, kind)
    torch.manual_seed(1)
    total, r, f = by_hand(twin, real, fake, kind, 0.3)
    assert_equal((out.total, out.real, out.fake), (total, r, f))
    (-1.7 * out.total).backward()
    actual = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained(critic)]
    assert_equal(actual, gradients(-1.7 * total, twin))
    torch.testing.assert_close(critic.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", ["", "gp", "r1", "r2", "r1r2"])
def test_the_reference_is_the_update_in_plain_autograd(kind):
    critic, real, fake = setup("two heads")
    torch.manual_seed(1)
    out = update(critic, real, fake, kind, reference)
    torch.manual_seed(1)
    assert_equal(gradients(out.total, critic), gradients(by_hand(critic, real, fake, kind, 0.3)[0], critic))
    assert inspect.signature(reference.critic_loss) == inspect.signature(relfast.critic_loss)


@BOTH
def test_the_parts_are_those_of_a_hand_calculation(ops):
    real, fake = torch.tensor([[1.0, 1], [0, 0]]), torch.tensor([[0.0, 0], [1, -1]])
    critic = lambda x: (x * torch.tensor([3.0, 4])).sum(1)  # noqa: E731
    for name, penalty, total in (
        ("wgan-gp", 16, 28),
        ("WGAN-R2", 25, 21),
        ("wgan-r1r2", 50, 46),
        ("wgan", 0, -4),
    ):
        out = ops.critic_loss(critic, real, fake, name, penalty_weight=torch.tensor(2.0))
        assert [x.item() for x in (out.loss, out.penalty, out.total)] == pytest.approx([-4, penalty, total])
    out = ops.critic_loss(critic, real, fake, "wgan-r1r2", per_sample=True)
    assert {k: v.tolist() for k, v in out.per_sample.items()} == {
        "loss": [-7, -1],
        "r1": [25, 25],
        "r2": [25, 25],
    }


class Passes(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op == torch.ops.aten.convolution.default
        self.count += sum(args[-1][:2]) if op == torch.ops.aten.convolution_backward.default else 0
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_critic_like_r3gans_costs_four_passes_for_each_batch(autocast):
    critic, (real, fake) = foreign_critics.Bottlenecks(4, 8), torch.randn(2, 3, 3, 8, 8)
    labels = torch.tensor([1, 0, 1])
    with Passes() as forward:
        critic(real, labels)
    with Passes() as passes:
        with torch.autocast("cpu", enabled=autocast):
            out = update(critic, real, fake, args=[labels])
        out.total.backward()
    assert (out.method, out.obstacle) == ("closed form", None)
    assert passes.count == 2 * (4 * forward.count - 1)  # The fixed filter has no weight gradient.


@pytest.mark.parametrize(
    ("name", "method", "obstacle"),
    [
        ("minibatch deviation", "layer by layer", "Sqrt"),
        ("custom backward", "layer by layer", "Reverse"),
        ("tensor hook", "layer by layer", "a hook on a tensor or module"),
        ("batch mean", "closed form with two backward passes", "Sub"),
        ("two heads", "closed form with two backward passes", "layers that several outputs share"),
        ("smooth", "layer by layer", "Gelu"),
        ("frozen backbone", "closed form", None),
        ("scales", "closed form", None),
    ],
)
def test_it_says_which_method_it_took_and_what_prevented_a_better_one(name, method, obstacle):
    critic, real, fake = setup(name)
    out = update(Pooled(critic), real, fake)
    assert (out.method, out.obstacle) == (method, obstacle)


@pytest.mark.parametrize(("width", "obstacle"), [(8, "layers too small to gain"), (512, None)])
def test_linear_layers_get_the_closed_form_where_it_repays_its_cost(width, obstacle):
    critic = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
    assert update(critic, *torch.randn(2, 64, width)).obstacle == obstacle


def test_the_backward_pass_stays_out_of_a_frozen_backbone():
    critic, real, fake = setup("frozen backbone")
    out = update(critic, real, fake, "r1")
    with Passes() as passes:
        out.penalty.backward()
    assert passes.count == 4  # Two tangents, and two weight gradients.


@SOME
def test_each_part_and_any_extra_term_has_its_own_gradient(name):
    critic, real, fake = fixed(name)

    def results(ops):
        out = update(critic, real, fake, ops=ops)
        extra = out.real.square().mean() + (out.fake * out.real.flip(0)).sum() + critic(real + 1).mean()
        terms = [out.loss, out.penalty, 3 * out.loss - out.penalty.sqrt(), out.total + extra, out.total]
        one = torch.autograd.grad(out.total, trained(critic)[-2], retain_graph=True)
        return one, [gradients(term, critic, retain_graph=True) for term in terms]

    assert_equal(results(relfast), results(reference))


@SOME
def test_the_gradient_can_be_differentiated_again(name):
    critic, real, fake = fixed(name)

    def second(total):
        return gradients(sum(g.square().sum() for g in gradients(total, critic, create_graph=True)), critic)

    assert_equal(
        second(update(critic, real, fake).total), second(by_hand(critic, real, fake, "r1r2", 0.3)[0])
    )


@SOME
def test_gradients_accumulate_over_calls_and_over_backward_passes(name):
    critic, real, fake = fixed(name)
    first, second = update(critic, real, fake), update(critic, fake, real)
    (first.total + second.total).backward()
    update(critic, real, fake).total.backward()
    total = 2 * by_hand(critic, real, fake, "r1r2", 0.3)[0] + by_hand(critic, fake, real, "r1r2", 0.3)[0]
    assert_equal([p.grad for p in trained(critic)], gradients(total, critic))


def with_features():
    critic = Around(
        lambda s, x: x,
        heads=lambda s, y: {"logits": s.last(z := s.middle(y)).mean((1, 2, 3)), "maps": [y, z]},
    )
    return critic.double(), *torch.randn(2, 3, 3, 8, 8, dtype=torch.float64)


def test_whole_outputs_come_back_with_their_graphs_for_feature_matching():
    critic, real, fake = with_features()

    def results(ops):
        out = update(critic, real, fake, ops=ops, logits=lambda output: output["logits"])
        maps = out.real_output["maps"], out.fake_output["maps"]
        total = out.total + sum(F.l1_loss(a, b) for a, b in zip(*maps, strict=True))
        at_maps = torch.autograd.grad(total, maps[0], retain_graph=True)
        critic.zero_grad()
        total.backward()
        return at_maps, [p.grad for p in critic.parameters()]

    assert_equal(results(relfast), results(reference))


@pytest.mark.parametrize("where", ["weights", "a map, afterwards", "a module"])
def test_hooks_see_and_change_the_gradients_as_under_autograd(where):
    critic, real, fake = with_features()
    nn.utils.parametrize.register_parametrization(critic.middle, "bias", nn.Tanh())
    if where == "weights":
        for parameter in critic.parameters():
            parameter.register_hook(lambda g: (3 * g).clamp(-0.1, 0.1))
    if where == "a module":
        critic.middle.register_full_backward_hook(lambda _, given, __: (2 * given[0],))

    def results(ops):
        out = update(critic, real, fake, ops=ops, logits=lambda output: output["logits"])
        if where == "a map, afterwards":
            out.real_output["maps"][1].register_hook(lambda g: 5 * g)
        critic.zero_grad()
        out.total.backward()
        return [p.grad for p in critic.parameters()]

    assert_equal(results(relfast), results(reference))


def test_gradients_flow_into_args_and_not_into_the_samples():
    network, real, fake = setup("residual")
    leaf = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    gain, bias = leaf.exp().split(1, 1)
    critic = lambda x, gain, bias: F.leaky_relu(network(x) + bias) * gain  # noqa: E731
    out = update(critic, real.requires_grad_(), fake.requires_grad_(), args=[gain, bias])
    expected = by_hand(critic, real, fake, "r1r2", 0.3, [gain, bias])[0]
    wanted = [gain, bias, leaf, *network.parameters()]
    assert_equal(*(torch.autograd.grad(x, wanted, retain_graph=True) for x in (out.total, expected)))
    out.total.backward()
    assert real.grad is fake.grad is None


@BOTH
def test_each_batch_is_seen_once_with_its_own_labels_and_is_left_unchanged(ops):
    seen, real, fake = [], torch.ones(2, 3), torch.zeros(2, 3)

    def critic(x, label, *, log):
        log.append((x[0, 0].item(), label))
        return x.add_(1).sum(1)

    update(critic, real, fake, "r1", ops, args=["cat"], fake_args=["dog"], kwargs={"log": seen})
    assert seen == [(1, "cat"), (0, "dog")]
    assert (real.sum(), fake.sum()) == (6, 0)


@BOTH
@pytest.mark.parametrize("called_in", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["", "gp", "r1"])
def test_tensors_and_calls_of_any_grad_mode_give_the_same_total(ops, called_in, kind):
    critic, real, fake = setup("residual")
    torch.manual_seed(1)
    expected = by_hand(critic, real, fake, kind, 0.3)[0]
    with torch.inference_mode():
        real, fake, ones = real.clone(), fake.clone(), torch.ones(3, dtype=torch.float64)
        options = {"args": [ones[:, None]], "sample_weights": ones, "mask": ones > 0}
    torch.manual_seed(1)
    with called_in():
        out = update(lambda x, gain: critic(x) * gain, real, fake, kind, ops, **options)
    assert_equal(out.total, expected)
    assert out.total.requires_grad == out.real.requires_grad == (called_in is torch.enable_grad)


def test_autograds_errors_are_kept_for_a_changed_weight_and_a_second_backward_pass():
    critic, real, fake = setup("residual")
    out = update(critic, real, fake)
    out.total.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        out.total.backward()
    out = update(critic, real, fake)
    torch.optim.SGD(critic.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.total.backward()


@SOME
@pytest.mark.parametrize("backward", [True, False])
def test_activations_are_freed_by_the_backward_pass_or_with_the_result(name, backward):
    class Storages(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            for x in result if isinstance(result, tuple) else [result]:
                if isinstance(x, torch.Tensor) and x.ndim == 4 and len(x) == 7 and x.shape[1] in (2, 4):
                    made.append(weakref.ref(x.untyped_storage()))
            return result

    (critic, *_), (real, fake), made = fixed(name), torch.randn(2, 7, 3, 8, 8, dtype=torch.float64), []
    if name == "minibatch deviation":
        critic = Around(lambda self, x: self.middle(x + x.std(0))).double()
    gc.disable()
    try:
        with Storages():
            out = update(critic, real, fake)
        assert any(storage() is not None for storage in made)
        if backward:
            out.total.backward()
        else:
            del out
        assert all(storage() is None for storage in made)
    finally:
        gc.enable()


@SOME
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_and_a_loss_scale_change_the_gradients_only_by_rounding(device, name, dtype):
    critic, real, fake = setup(name, device, torch.float32)
    critic.eval() if name != "u-net" else [critic(real) for _ in range(30)]
    results = []
    for ops in (relfast, reference):
        scaler, optimiser = (
            torch.amp.GradScaler(device.type, init_scale=256),
            torch.optim.SGD(trained(critic)),
        )
        critic.zero_grad()
        with torch.autocast(device.type, dtype):
            out = update(critic.eval(), real, fake, ops=ops)
        scaler.scale(out.total).backward()
        scaler.unscale_(optimiser)
        results.append((out.total, torch.cat([p.grad.flatten() for p in trained(critic)])))
    assert results[0][0].dtype == torch.float32
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 8 * torch.finfo(dtype).eps)


def test_a_layer_that_opts_out_of_autocast_stays_in_float32(monkeypatch):
    as_if_large(monkeypatch)
    first, last, (real, fake) = nn.Linear(5, 5), nn.Linear(5, 1), torch.randn(2, 4, 5)

    def critic(x):
        with torch.autocast("cpu", enabled=False):
            return last(first(x).relu())

    with torch.autocast("cpu"):
        actual = gradients(update(critic, real, fake).total, first)
    torch.testing.assert_close(actual, gradients(by_hand(critic, real, fake, "r1r2", 0.3)[0], first))


@BOTH
def test_a_custom_loss_takes_its_penalty_by_keyword(ops):
    critic, real, fake = setup("residual")
    custom = relfast.CustomLoss("average", lambda y: F.softplus(-y), F.softplus)
    out = ops.critic_loss(critic, real, fake, custom, penalty="r2", penalty_weight=0.3)
    assert_equal(gradients(out.total, critic), gradients(by_hand(critic, real, fake, "r2", 0.3)[0], critic))


@BOTH
@pytest.mark.parametrize("share", [1, 0.5])
def test_finite_differences_estimate_the_penalty_though_the_critic_draws_at_random(ops, share):
    weight = torch.tensor([3.0, 4], requires_grad=True)
    critic = lambda x: [(x + torch.randn_like(x)) @ weight, x[:, :1]]  # noqa: E731
    real, fake = torch.randn(2, 40_000, 2)
    out = update(critic, real, fake, "r1r2", ops, noise_scale=0.01, penalty_share=share)
    assert out.method == "finite differences"
    assert out.penalty.item() == pytest.approx(2 * (4**2 + 4**2), rel=0.03)
    assert torch.autograd.grad(out.penalty, weight)[0].tolist() == pytest.approx([16, 16], rel=0.05)


@BOTH
def test_finite_differences_are_the_papers_term_over_the_noises_variance(ops):
    (network, real, fake), seen = setup("smooth"), []
    out = update(lambda x: seen.append(x) or network(x), real, fake, "r1", ops, noise_scale=0.1)
    assert (seen[2] - real).std().item() == pytest.approx(0.1, rel=0.3)
    assert_equal(out.penalty, F.mse_loss(network(seen[2]), network(real)) / 0.1**2)


@BOTH
@pytest.mark.parametrize("kind", ["gp", "r1r2"])
def test_a_share_of_the_batch_is_penalised_with_its_own_labels(ops, kind):
    network, real, fake = setup("residual")
    critic, gains = lambda x, gain: network(x) * gain, torch.tensor([[1.0], [2], [3]])
    torch.manual_seed(1)
    out = update(critic, real, fake, kind, ops, args=[gains], penalty_share=0.5)
    torch.manual_seed(1)
    penalty = reference.gradient_penalty(critic, real[:2], fake[:2], kind, args=[gains[:2]])
    total = by_hand(critic, real, fake, "", 0, [gains])[0] + (0.3 if kind == "gp" else 0.15) * penalty
    assert_equal(gradients(out.total, network), gradients(total, network))


@BOTH
def test_masks_and_sample_weights_reach_the_loss_and_the_penalty(ops):
    critic, real, fake = setup("shared weights")
    mask, weights = torch.rand(3, 1, 6, 6) < 0.5, torch.tensor([2.0, 5, 0.5], dtype=torch.float64)
    mask[1] = False
    out = ops.critic_loss(critic, real, fake, "rsgan-r1", mask=mask, sample_weights=weights, per_sample=True)
    r, f = critic(real.requires_grad_()), critic(fake)
    loss = (F.softplus(f - r) * weights.view(3, 1, 1, 1))[mask].mean()
    penalty = (norms(r[mask], real).square() * weights)[[0, 2]].mean()
    assert_equal((out.loss, out.penalty, out.real), (loss, penalty, r))
    assert_equal((out.per_sample["loss"].mean(), out.per_sample["r1"].mean()), (loss, penalty))
    assert_equal(gradients(out.total, critic), gradients(loss + 5 * penalty, critic))


@BOTH
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": "rsgam-r1"}, "Did you mean 'rsgan'"),
        ({"loss": 0.3}, "must be a name"),
        ({"penalty": "r2"}, "names its penalty already"),
        ({"loss": "rsgan", "penalty": "r3"}, "unknown penalty"),
        ({"penalty_weight": -1}, "0 or more"),
        ({"penalty_weight": torch.ones(2)}, "one number"),
        ({"penalty_share": 0}, "above 0 and at most 1"),
        ({"noise_scale": 0}, "above 0"),
        ({"loss": "rsgan-gp", "noise_scale": 0.1}, "no such estimate"),
        ({"args": torch.ones(2)}, r"args=\[labels\]"),
        ({"fake": None}, "fake samples must be a tensor"),
        ({"critic": torch.flatten, "sample_weights": torch.ones(6)}, "the 2 samples first"),
        ({"mean": "detached"}, "average form"),
        ({"critic": lambda x: {"logits": x}}, "holds a dict.*logits=lambda"),
        ({"critic": lambda x: x.detach()}, "no gradient"),
        ({"critic": lambda x: x.detach().requires_grad_()}, "detach the samples"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(ops, changes, message):
    given = {"critic": torch.sin, "real": torch.ones(2, 3), "fake": torch.ones(2, 3), "loss": "rsgan-r1"}
    with pytest.raises(ValueError, match=message):
        ops.critic_loss(**given | changes)
