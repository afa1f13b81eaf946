"""The parts of the fast recipe, against plain autograd in float64 and against hand calculations."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from relfast import reference
from relfast.engine import muon
from relfast.ops.plain_augment import KINDS, augment
from relfast.recipes import presets
from relfast.recipes.config import Recipe
from relfast.recipes.schedule import schedule
from relfast.system.layout import flatten_channels_last as last
from relfast.system.size import Size
from tests.helpers import advance, assert_near, disturbed, tiny_step

PLAIN = {"arch": "dcgan", "critic_norm": "none", "critic_bias": "on", "size": Size(16, 24)}


def by_autograd(step, batch):
    """Both networks' gradients from one batch, by the textbook's double backward."""
    r, generator, critic = step.recipe, *map(copy.deepcopy, (step.generator.module, step.critic.module))
    real = step.batches.reals(batch, torch.float64)
    fake = step.batches.fakes(batch, generator(batch.noise.double(), batch.labels))
    logits = critic(real, batch.labels), critic(fake, batch.labels)
    loss = reference.discriminator_loss(*logits, r.base_loss)
    mix = batch.mix.view(-1, 1, 1, 1)
    points = {None: [], "gp": [mix * real + (1 - mix) * fake], "r1": [real], "r1r2": [real, fake]}[r.penalty]
    for x in (x.detach().requires_grad_() for x in points):
        norms = (
            torch.autograd.grad(critic(x, batch.labels).sum(), x, create_graph=True)[0].flatten(1).norm(dim=1)
        )
        loss = loss + r.penalty_weight * ((norms - 1) ** 2 if r.penalty == "gp" else norms**2 / 2).mean()
    return (
        torch.autograd.grad(loss, list(critic.parameters()), retain_graph=True),
        torch.autograd.grad(reference.generator_loss(*logits, r.base_loss), list(generator.parameters())),
    )


def assert_matches_autograd(device="cpu", **settings):
    step = disturbed(tiny_step(device, torch.float64, **PLAIN | settings, lr_critic=0.0))
    step.seek(0)
    batches = step.batches.draw()
    expected = by_autograd(step, batches[0])[0], by_autograd(step, batches[-1])[1]
    advance(step, [0])
    for network, gradients in zip((step.critic, step.generator), expected, strict=True):
        ours = torch.cat([x.flatten() for x in network.views(network.gradient).values()])
        assert ours.any()
        assert_near(ours, torch.cat([x.flatten() for x in gradients]), 1e-10)


@pytest.mark.parametrize("penalty", ["", "-gp", "-r1", "-r1r2"])
@pytest.mark.parametrize("loss", ["rasgan", "rsgan", "hinge", "ralsgan", "allpairs", "fgan-kl"])
def test_one_pass_gives_both_gradients_of_one_batch(device, loss, penalty):
    assert_matches_autograd(device, loss=loss + penalty, updates="one-pass")


@pytest.mark.parametrize("updates", ["alternating", "one-pass"])
@pytest.mark.parametrize("loss", ["rasgan", "rasgan-gp", "rsgan-r1", "rasgan-r1r2"])
@pytest.mark.parametrize(
    "option",
    [
        {"arch": "resnet", "generator_norm": "none", "critic_width": 8},
        {"arch": "resnet", "classes": 3},
        {"arch": "standard", "classes": 3},
        {"critic_norm": "batch", "classes": 3},
        {"augment": "all", "flip": "on"},
        {"augment": "all", "pack": 2, "activation": "tanh"},
    ],
    ids=str,
)
def test_each_ingredient_works_with_each_penalty(updates, loss, option):
    assert_matches_autograd(loss=loss, updates=updates, **option)


def test_the_critic_projects_its_features_on_the_class():
    critic = disturbed(tiny_step(dtype=torch.float64, **PLAIN, classes=3)).critic.module
    *body, head = critic
    x, labels = torch.randn(4, 3, 24, 16, dtype=torch.float64), torch.tensor([2, 0, 1, 2])
    features = torch.nn.Sequential(*body)(x)
    pooled = features.sum((2, 3)) / features[0, 0].numel() ** 0.5
    expected = F.conv2d(features, head.weight).flatten() + (head.projection.flatten(1)[labels] * pooled).sum(
        1
    )
    torch.testing.assert_close(critic(x, labels), expected)


def test_labels_stay_with_their_images():
    step = tiny_step(classes=40)
    step.seek(7)
    images = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), dtype=np.uint8))
    for batch in step.batches.draw():
        assert torch.equal(batch.images.permute(0, 2, 3, 1), images[batch.labels])


def test_augmentation_is_diffaugments():
    x = torch.randn(1, 3, 16, 24, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    uniforms = torch.tensor([[0.75, 0.25, 1.0, 0.99, 0.5, 0.0, 0.0]])
    coloured = x + 0.25
    coloured = torch.lerp(coloured.mean(1, keepdim=True), coloured, 0.5)
    coloured = torch.lerp(coloured.mean(), coloured, 1.5)
    moved = F.pad(coloured, (3, -3, -2, 2))  # An eighth of each side: up, and to the right.
    cut = moved.clone()
    cut[..., 4:12, :6] = 0  # Half of each side, about the middle of the left edge.
    for count, expected in enumerate([coloured, moved, cut], 1):
        torch.testing.assert_close(augment(x, uniforms, KINDS[:count]), expected)


@pytest.mark.parametrize("flip", ["off", "on"])
def test_reals_are_mirrored_only_on_request(flip):
    step = tiny_step(batch_size=64, flip=flip)
    step.seek(0)
    batch = step.batches.draw()[0]
    seen, real = step.batches.reals(batch, torch.float32), batch.images / 127.5 - 1
    same, mirrored = ((seen == x).flatten(1).all(1) for x in (real, real.flip(3)))
    assert (same ^ mirrored).all()
    assert 20 < mirrored.sum() < 44 if flip == "on" else same.all()


def test_the_schedules_rise_anneal_and_then_stay():
    recipe = Recipe(
        lr_critic=0.5,
        lr_generator=0.25,
        warm_up=4,
        anneal=100,
        lr_final=0.5,
        penalty_final=0.1,
        loss="rsgan-r1",
    )
    rows = schedule(recipe, 0, 10_000)[:, :3]
    np.testing.assert_allclose(rows[0], [0.125, 0.0625, 5])
    np.testing.assert_allclose(rows[50], [0.375, 0.1875, 2.75], rtol=1e-6)
    assert (rows[100:] == np.float32([0.25, 0.125, 0.5])).all()


def test_the_penalty_follows_its_schedule_in_the_step():
    annealed, constant = tiny_step(anneal=10, penalty_final=0.25), tiny_step(penalty_weight=2.5)
    for step in (annealed, constant):
        advance(step, [10])
    assert torch.equal(annealed.critic.gradient, constant.critic.gradient)


def fast(side=32, images=50_000, **flags):
    return presets.fast(presets.Situation(flags, torch.device("cpu"), Size(side, side), images))


def test_the_default_critic_learns_to_see_contrast():
    """One whose logit only scales with the image cannot tell that the contrast varies too much."""
    x = torch.randn(8, 3, 16, 16, dtype=torch.float64)
    scales = {}
    for name, change in {"default": {}, "no bias": {"critic_bias": "off"}}.items():
        settings = fast(16) | {"generator_width": 4, "critic_width": 4} | change
        del settings["steps"]
        step = tiny_step(dtype=torch.float64, **settings)
        advance(step, range(3))
        scales[name] = torch.allclose(step.critic.module(x / 2), step.critic.module(x) / 2)
    assert scales == {"default": False, "no bias": True}


def test_the_defaults_follow_the_data():
    assert fast()["augment"] == "none" != fast(images=200)["augment"]
    assert fast(64, loss="rasgan-r1r2")["penalty_weight"] > fast(32, loss="rasgan-r1r2")["penalty_weight"]
    assert fast(64)["generator_width"] < fast(64)["critic_width"] == fast(32)["critic_width"]
    assert fast(1024)["size"] == Size(128, 128)


@pytest.mark.parametrize(
    "settings", [{}, {"loss": "rsgan-r1r2", "updates": "one-pass"}, {"critic_norm": "batch"}], ids=str
)
def test_float16s_loss_scale_changes_neither_the_penalty_nor_the_gradients(device, settings):
    dtypes = (torch.float64, torch.float16, torch.float16)
    wide, low, high = (tiny_step(device, dtype, **PLAIN | settings, batch_size=16) for dtype in dtypes)
    for step, scale in ((wide, 1), (low, 8), (high, 256)):
        step.critic.loss_scale.fill_(scale)
        step.generator.loss_scale.fill_(scale)
        advance(step, [0])
    penalties = [step.history.summary(1, 1)["penalty"] for step in (wide, low, high)]
    assert penalties[1] == penalties[2] == pytest.approx(penalties[0], rel=0.02)
    for name in ("critic", "generator"):
        ours, exact = (getattr(step, name).gradient for step in (high, wide))
        assert (ours - exact).norm() < 0.1 * exact.norm()


def test_float16_lowers_a_scale_that_overflows():
    step = tiny_step(**PLAIN, precision="fp16")
    step.critic.loss_scale.fill_(2.0**30)
    advance(step, range(20))
    assert 0 < step.skipped_updates(20) < 20
    assert step.critic.loss_scale == 2.0 ** (30 - step.skipped_updates(20))
    assert step.critic.master.isfinite().all()


def test_muon_takes_the_hidden_weights_and_adam_the_rest():
    with_muon, with_adam = (
        tiny_step(dtype=torch.float64, **PLAIN, optimiser=name) for name in ("muon", "adam")
    )
    before = {name: x.clone() for name, x in with_muon.critic.views(with_muon.critic.master).items()}
    for step in (with_muon, with_adam):
        advance(step, [0])
    critic = with_muon.critic
    adams, gradients = with_adam.critic.views(with_adam.critic.master), critic.views(critic.gradient)
    for name, weight in critic.views(critic.master).items():
        if name in ("0.weight", "2.weight"):
            unit = last(gradients[name]) / gradients[name].norm()
            direction = muon.orthogonalise(unit, 3)
            last(before[name]).sub_(direction, alpha=2e-4 * max(unit.shape) ** 0.5)
        torch.testing.assert_close(weight, before[name] if name in ("0.weight", "2.weight") else adams[name])
