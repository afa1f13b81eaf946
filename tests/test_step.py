"""The step against the paper's algorithm in stock autograd, in float64."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import relfast
from benchmarks.stock import Stock
from relfast.losses.names import LOSSES
from relfast.recipes import presets
from relfast.system.size import Size
from tests.helpers import PAPER_LOSSES, TINY, advance, assert_near, random_images, snapshot, tiny_step

LR = 2**-12  # Exact in the float32 that the schedule is kept in.


class Twin:
    """One of our networks beside its stock counterpart, started from the same weights."""

    def __init__(self, trainable, stock, base):
        self.ours, self.base = trainable, base
        mine, theirs = (
            [(name, layer) for name, layer in network.named_children() if list(layer.parameters())]
            for network in (trainable.module, stock.double())
        )
        self.layers = {name: layer for (name, _), (_, layer) in zip(mine, theirs, strict=True)}
        self.spectral = [layer.eval() for layer in self.layers.values() if hasattr(layer, "weight_orig")]
        with torch.no_grad():
            for value, parameter in self.pairs(trainable.master):
                parameter.copy_(value)
        for row, layer in enumerate(self.spectral):
            layer.weight_u.copy_(trainable.spectral.u[row, : len(layer.weight_u)])
            v = trainable.spectral.v[row, : len(layer.weight_v)]
            by_position = isinstance(layer, nn.Conv2d)
            layer.weight_v.copy_(v.view(-1, layer.in_channels).T.flatten() if by_position else v)

    def pairs(self, flat):
        """Each of our tensors, in stock's layout, with stock's parameter."""
        for name, value in self.ours.views(flat).items():
            index, kind = name.split(".")
            layer = self.layers[index]
            parameter = getattr(layer, f"{kind}_orig", getattr(layer, kind))
            if isinstance(layer, nn.Linear) and layer.out_features > 1:  # Ours makes its map channels-last.
                value = value.unflatten(0, (self.base[0] * self.base[1], -1)).transpose(0, 1)
            yield value.reshape(parameter.shape), parameter

    def power_iterations(self, count):
        for layer in self.spectral * count:
            (hook,) = layer._forward_pre_hooks.values()
            hook.compute_weight(layer, do_power_iteration=True)

    def assert_same(self):
        ours, theirs = zip(*self.pairs(self.ours.gradient), strict=True)
        expected = parameters_to_vector(parameter.grad.contiguous() for parameter in theirs)
        assert expected.any()
        assert_near(parameters_to_vector(value.contiguous() for value in ours), expected, 1e-10)
        for value, parameter in self.pairs(self.ours.master):
            # A bias before batch norm has only rounding error for a gradient, and Adam magnifies that.
            if parameter.grad.abs().max() > 1e-10 * expected.abs().max():
                assert_near(value, parameter.detach(), 0, floor=LR / 10_000)


def assert_steps_like_stock(device="cpu", steps=2, **settings):
    step = tiny_step(device, torch.float64, **settings | {"lr_critic": LR, "lr_generator": LR / 2})
    r = step.recipe
    stock = Stock(r, random_images(r), step.device)
    generator, critic = Twin(step.generator, stock.generator, r.base), Twin(step.critic, stock.critic, r.base)
    for number in range(steps):
        step.seek(number)
        images, noise, mix, *_ = zip(*step.batches.draw(), strict=True)
        reals = [x.double() / 127.5 - 1 for x in images]
        if LOSSES[r.base_loss].form == "plain":
            reals[r.critic_updates :] = [None] * r.generator_updates
        for i in range(r.critic_updates):
            stock.update_critic(reals[i], noise[i].double(), mix[i].double())
            critic.power_iterations(r.power_iterations)
        for i in range(r.critic_updates, len(noise)):
            stock.update_generator(reals[i], noise[i].double())
            generator.power_iterations(r.power_iterations)
        for group in (*stock.critic_adam.param_groups, *stock.generator_adam.param_groups):
            group["lr"] *= 1 - r.lr_decay
        advance(step, [number])
        critic.assert_same()
        generator.assert_same()


@pytest.mark.parametrize("loss", PAPER_LOSSES)
def test_each_of_the_papers_losses_steps_like_stock(device, loss):
    assert_steps_like_stock(device, loss=loss, loss_weight=0.5, power_iterations=1)


@pytest.mark.parametrize(
    "loss", ["rlsgan", "rhinge-r1", "rsgan-r1r2", "allpairs-gp", "fgan-kl", "fgan-pearson-r1"]
)
@pytest.mark.parametrize("critic_norm", ["spectral", "batch"])
def test_other_losses_and_penalties_step_like_stock(loss, critic_norm):
    assert_steps_like_stock(loss=loss, critic_norm=critic_norm)


@pytest.mark.parametrize("loss", ["ralsgan", "rasgan-gp"])
@pytest.mark.parametrize("preset", [name for name in presets.PRESETS if name.startswith("paper")])
def test_every_preset_of_the_paper_steps_like_stock(device, preset, loss):
    situation = presets.Situation({"loss": loss}, torch.device("cpu"), Size(32, 32), 50_000)
    settings = presets.PRESETS[preset](situation) | TINY | {"generator_width": 3, "critic_width": 3}
    del settings["steps"]
    assert_steps_like_stock(device, steps=1, loss=loss, **settings)


@pytest.mark.parametrize("arch", ["standard", "dcgan"])
@pytest.mark.parametrize(
    "option",
    [
        {},
        {"activation": "selu", "critic_norm": "batch"},
        {"activation": "tanh"},
        {"upsample": "nearest"},
        {"generator_norm": "spectral"},
        {"generator_updates": 2, "critic_updates": 2},
        {"generator_updates": 2, "loss": "hinge"},
        {"lr_decay": 0.5, "weight_decay": 0.01},
        {"channels": 1},
        {"critic_bias": "on"},
        {"pack": 3},
        {"size": Size(48, 24)},
    ],
    ids=str,
)
def test_each_option_steps_like_stock(arch, option):
    assert_steps_like_stock(arch=arch, **option)


def test_custom_functions_train_like_the_loss_that_they_spell():
    custom = relfast.CustomLoss("average", f1=lambda y: (y - 1) ** 2, f2=lambda y: (y + 1) ** 2)
    steps = (
        tiny_step(dtype=torch.float64, loss="custom-gp", custom_loss=custom),
        tiny_step(dtype=torch.float64, loss="ralsgan-gp"),
    )
    for step in steps:
        advance(step, range(2))
    torch.testing.assert_close(steps[0].state(), steps[1].state())


@pytest.mark.parametrize(
    ("settings", "one_batch"),
    [
        ({}, True),
        ({"arch": "dcgan", "critic_norm": "none"}, True),
        ({"arch": "resnet", "classes": 3}, True),
        ({"critic_norm": "batch"}, False),
        ({"activation": "tanh"}, False),
    ],
)
def test_the_critic_decides_whether_its_batches_share_one_pass(settings, one_batch):
    assert tiny_step(**settings).gan.judges[0].traits.one_batch == one_batch


@pytest.mark.parametrize("settings", [{}, {"loss": "rsgan-r1r2"}, {"critic_norm": "batch"}], ids=str)
def test_bfloat16_gradients_point_where_float64s_do(device, settings):
    wide, narrow = (
        tiny_step(device, dtype, batch_size=16, **settings) for dtype in (torch.float64, torch.bfloat16)
    )
    for step in (wide, narrow):
        advance(step, [0])
    assert narrow.critic.master.dtype == narrow.critic.parameters[-1].dtype == torch.float32
    assert narrow.critic.parameters[0].dtype == torch.bfloat16
    assert torch.cosine_similarity(narrow.critic.gradient.double(), wide.critic.gradient, 0) > 0.97


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_a_non_finite_gradient_skips_its_update_and_is_counted(device, optimiser):
    step = tiny_step(device, optimiser=optimiser)
    advance(step, [0])
    before, healthy = snapshot(step), step.differentiate

    def poisoned(*inputs):
        result = healthy(*inputs)
        if result.generator:
            result.generator.parameters[0][0] = torch.inf
        return result

    step.differentiate = poisoned
    advance(step, [1])
    changed = {
        name.split(".")[0] for name, tensor in step.state().items() if not torch.equal(tensor, before[name])
    }
    assert changed == {"critic", "history"}
    assert step.skipped_updates(2) == 1


def test_the_averages_half_life_is_a_share_of_the_run_so_far():
    step = tiny_step(average=0.05)
    advance(step, [0])
    first = step.generator.master.clone()
    assert torch.equal(step.generator.result()["0.bias"], step.generator.views(first)["0.bias"])
    advance(step, [20])  # A half-life of one step.
    halfway = step.generator.views((first + step.generator.master) / 2)
    torch.testing.assert_close(step.generator.result(), halfway, rtol=0, atol=1e-7)
