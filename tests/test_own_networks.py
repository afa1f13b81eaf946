"""`relfast.fit` with a caller's networks."""

import copy
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relfast
from examples import r3gan, stylegan2
from relfast import reference, sample, train
from relfast.engine.network import Network
from relfast.recipes.own import Own
from relfast.runs import plan
from relfast.system.errors import UserError
from tests.critics import script
from tests.helpers import RUN, advance, assert_near, assert_same_run, error_of, weights
from tests.own_networks import IMAGES, TINY, Critic, Generator, fit, pair


def own_step(own, **settings):
    return plan.make({"data": IMAGES, **TINY, **settings}, None, own=own).step(dtype=torch.float64)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "relfast"]


def smooth_generator():
    return nn.Sequential(nn.Linear(6, 192), nn.Tanh(), nn.Unflatten(1, (3, 8, 8)))


class TwoLevels(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 3, 3, 1, 1), nn.Conv2d(3, 5, 4, 2, 1)

    def forward(self, x):
        x = self.first(x).tanh()
        return [x, self.second(x).relu()]


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, 4, 1), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3)) for width in (3, 5)
        )

    def forward(self, levels):
        return [head(level) for head, level in zip(self.heads, levels, strict=True)]


@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("updates", ["alternating", "one-pass"])
@pytest.mark.parametrize("frozen_stage", [False, True])
def test_heads_patches_terms_and_features_get_autograds_gradients(frozen_stage, updates, micro_batch):
    generator, critic = smooth_generator(), Heads() if frozen_stage else Critic(dropout=0).eval()
    features = TwoLevels() if frozen_stage else None
    terms = {
        "critic_terms": {"drift": lambda real, fake: 0.3 * real[1].square().mean()},
        "generator_terms": {"dull": lambda images: 0.7 * images.abs().mean()},
    }
    own = Own(generator=generator, critic=critic, features=features, **terms)
    settings = {"loss": "rasgan-r1r2", "penalty_weight": 3.0, "lr_critic": 0.0, "augment": "none"}
    step = own_step(own, **settings, updates=updates, micro_batch=micro_batch)
    stage = features.double() if features else lambda x: [x]

    def judged(batch):
        images = generator(batch.noise.double())
        inputs = [stage(x.requires_grad_()) for x in (batch.images.double() / 127.5 - 1, images)]
        return images, inputs, [list(critic(x if features else x[0])) for x in inputs]

    step.seek(0)
    batches = step.batches.draw()
    _, inputs, logits = judged(batches[0])
    loss_d = reference.discriminator_loss(*logits) + 0.3 * logits[0][1].square().mean()
    for x, heads in zip(inputs, logits, strict=True):
        # Each level is an input of its own, so no gradient flows from one into another.
        leaves = [level.detach().requires_grad_() for level in x]
        heads = critic(leaves if features else leaves[0])
        slopes = torch.autograd.grad(sum(head.sum() for head in heads), leaves, create_graph=True)
        loss_d = loss_d + 3 / 2 * sum(slope.square().sum() for slope in slopes) / 4
    images, _, logits = judged(batches[-1])
    loss_g = reference.generator_loss(*logits) + 0.7 * images.abs().mean()

    losses = {step.critic: loss_d, step.generator: loss_g}
    gradients = [torch.autograd.grad(losses[x], x.parameters, materialize_grads=True) for x in losses]
    advance(step, [0])
    for network, expected in zip(losses, gradients, strict=True):
        ours = network.views(network.gradient).values()
        assert_near(*(torch.cat([x.flatten() for x in side]) for side in (ours, expected)), 1e-10)
    assert step.history.summary(1, 1)["dull"] == pytest.approx(0.7 * images.abs().mean().item())


def test_a_term_gets_float32_images_and_must_return_one_number():
    seen = set()
    with pytest.raises(UserError, match=r"'each' must return a tensor of one number.*not shape \[4\]"):
        fit(
            **pair(),
            precision="bf16",
            generator_terms={"each": lambda x: seen.add(x.dtype) or x.mean((1, 2, 3))},
        )
    assert seen == {torch.float32}


def test_one_pass_of_a_frozen_stage_serves_both_updates(monkeypatch):
    step, calls = own_step(Own(generator=smooth_generator(), critic=Heads(), features=TwoLevels())), []
    forward = TwoLevels.forward
    monkeypatch.setattr(TwoLevels, "forward", lambda self, x: calls.append(len(x)) or forward(self, x))
    advance(step, [0])
    assert calls == [4, 4]  # The fakes, and the reals.
    assert step.skipped_updates(1) == 0


@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "bf16", "loss": "rsgan-r1r2"}, {"precision": "fp16"}, {"micro_batch": 2}],
    ids=str,
)
def test_buffers_and_randomness_continue_bit_for_bit(settings):
    settings |= {"eval_every": 2, "log_every": 2}
    fit(**pair(), **settings, out="whole", steps=6)
    fit(**pair(), **settings, steps=2)
    fit(**pair(seed=1), steps=6, precision=None)
    assert_same_run(RUN, "whole")
    assert weights(RUN)[0]["generator.buffers.norm.num_batches_tracked"] == 6 * 2 * (
        1 + ("micro_batch" in settings)
    )


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", ["off", "on"])
def test_random_networks_are_replayed_on_a_gpu_and_continue(compiles, caplog):
    settings = {"device": "cuda", "compile": compiles, "log_every": 1}
    whole = fit(**pair(), **settings, out="whole", steps=4)
    fit(**pair(), **settings, steps=2)
    continued = fit(**pair(seed=1), **settings, steps=4)
    assert not warnings(caplog)
    assert continued.log[-1]["loss_d"] == pytest.approx(whole.log[-1]["loss_d"], rel=1e-3)


def test_a_networks_random_numbers_are_fresh_at_each_step_and_repeat_in_a_micro_batch():
    drawn, networks = [], pair()
    networks["generator"].last.register_forward_pre_hook(lambda *_: drawn.append(torch.rand(()).item()))
    step = own_step(Own(**networks), micro_batch=2, updates="one-pass")
    drawn.clear()
    advance(step, [0, 1])
    assert (drawn[0:2], drawn[4:6]) == (drawn[2:4], drawn[6:8])
    assert len(set(drawn)) == 4


@pytest.mark.parametrize("example", [stylegan2, r3gan], ids=["stylegan2", "r3gan"])
def test_the_examples_are_short_and_continue_bit_for_bit(example):
    assert len(Path(example.__file__).read_text().splitlines()) < 80
    for out, steps in (("whole", 2), ("run", 1), ("run", 2)):
        torch.manual_seed(0)
        networks = {"generator": example.Generator(), "critic": example.Critic()}
        fit(IMAGES, **networks, **example.SETTINGS, out=out, steps=steps, metric="none", eval_every=1)
    assert_same_run(RUN, "whole")


def test_the_callers_modules_are_trained_and_come_back_as_ordinary_ones():
    networks = pair()
    generator, critic = networks["generator"].eval(), networks["critic"]
    before = copy.deepcopy(critic.state_dict())
    run = fit(**networks, precision="bf16")
    assert run.critic is critic
    assert torch.equal(critic.frozen.weight, before["frozen.weight"])
    assert not torch.equal(critic.patches.weight, before["patches.weight"])
    assert torch.equal(critic.patches.weight, weights(RUN)[0]["critic.weights.patches.weight"])
    assert not generator.training
    assert generator.norm.num_batches_tracked > 0
    assert all(x.is_contiguous() and x.dtype == torch.float32 for x in critic.parameters())
    assert "forward" not in vars(critic.whole)


def test_a_saved_generator_needs_its_module_and_draws_the_same_pictures(capsys):
    run = fit(**pair())
    loaded = relfast.load_generator(RUN, network=Generator())
    state = torch.get_rng_state()
    assert torch.equal(loaded.sample(70, seed=1), run.generator.sample(70, seed=1))
    assert torch.equal(loaded.sample(3, seed=1), loaded.sample(70, seed=1)[:3])
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(UserError, match=r"first.weight is \[256, 6\] in the file, and \[64, 6\]"):
        relfast.load_generator(RUN, network=Generator(side=4))
    assert "network=" in error_of(sample.main, ["run"], capsys)
    assert "relfast.fit(generator=...)" in error_of(train.main, ["--out=run"], capsys)


def test_half_precision_spares_the_logits_and_what_a_network_lists():
    critic, seen = Critic(), {}
    for name in ("conv", "patches", "whole"):
        getattr(critic, name).register_forward_hook(lambda _, __, y, name=name: seen.update({name: y.dtype}))
    network = Network.of(critic)
    network(torch.bfloat16, torch.randn(2, 3, 8, 8))
    assert seen == {"conv": torch.bfloat16, "patches": torch.float32, "whole": torch.float32}
    assert set(network.muon) == {"frozen.weight", "conv.weight_orig", "unused.weight"}

    critic.float32_parameters, critic.muon_parameters = lambda: ["conv.bias"], lambda: [critic.patches.weight]
    network = Network.of(critic)
    network(torch.bfloat16, torch.randn(2, 3, 8, 8))
    assert seen == {"conv": torch.float32, "patches": torch.bfloat16, "whole": torch.bfloat16}
    assert network.muon == ["patches.weight"]


def test_own_and_built_in_networks_mix_and_fine_tune():
    images = F.interpolate(IMAGES, 16)
    fit(images, generator=Generator(16), critic_width=4, steps=1)
    tuned = fit(images, generator=Generator(16), init_from="run", out="tuned", lr_generator=0, steps=1)
    assert torch.equal(tuned.generator.network.first.weight, weights(RUN)[1]["first.weight"])
    assert (
        fit(images, critic=Critic(), generator_width=4, out="other", steps=1).generator.sample(1).shape[2]
        == 16
    )


def test_a_compiled_step_keeps_buffers_and_randomness(caplog):
    settings = {
        "updates": "one-pass",
        "loss": "rsgan-r1",
        "optimiser": "adam",
        "lr_critic": 0,
        "lr_generator": 0,
    }
    eager, compiled = (fit(**pair(), **settings, compile=how, out=how) for how in ("off", "on"))
    assert not warnings(caplog)
    assert compiled.log[-1]["loss_d"] == pytest.approx(eager.log[-1]["loss_d"], rel=1e-4)
    buffers = [{k: v for k, v in weights(Path(out))[0].items() if "buffers" in k} for out in ("on", "off")]
    torch.testing.assert_close(*buffers)


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 2, 3, 1, 1), nn.Linear(128, 1)

    def forward(self, x):
        return self.head(self.conv(x).relu().view(x.size(0), -1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, script])
def test_a_wrapped_critic_that_views_grey_images_trains_as_the_plain_one(wrap):
    for out, critic in (("plain", lambda x: x), ("run", wrap)):
        torch.manual_seed(0)
        generator = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Unflatten(1, (1, 8, 8)))
        fit(IMAGES[:, :1], generator=generator, critic=critic(Flat()), out=out, optimiser="adam", steps=1)
    torch.testing.assert_close(weights(RUN), weights(Path("plain")), rtol=0, atol=1e-4)


class Awkward(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.layer, self.calls = habit, nn.Linear(192, 1), 0
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        logits = self.layer(x.flatten(1))
        if self.habit == "counts":
            self.calls += 1
        elif self.habit == "assigns":
            self.level = 0.9 * self.level + 0.1 * logits.detach().mean()
        elif self.habit == "reads":
            return logits if logits.mean() > 0 else 2 * logits
        return logits * (1 + random.random()) if self.habit == "draws" else logits


@pytest.mark.parametrize(
    ("habit", "cause"), [("counts", "calls"), ("assigns", "level"), ("draws", "Python's"), ("reads", "Error")]
)
def test_a_network_that_cannot_be_compiled_trains_with_one_line_on_why(caplog, habit, cause):
    for how in ("on", "off"):
        torch.manual_seed(0)
        fit(generator=smooth_generator(), critic=Awkward(habit), compile=how, out=how)
    (line,) = warnings(caplog)
    assert "without torch.compile" in line
    assert cause in line
    assert_same_run("on", "off")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda: {"generator": Generator(16)}, r"\[3, 16, 16\], and the data's are \[3, 8, 8\]"),
        (lambda: {"channels": 1}, r"\[3, 8, 8\], and the data's are \[1, 8, 8\]"),
        (lambda: {"noise": 5}, r"fails on noise of shape \[4, 5\].*noise="),
        (lambda: {"generator": nn.Linear(6, 9)}, r"\[4, channels, height, width\], and gives \[4, 9\]"),
        (lambda: {"critic": nn.Conv2d(1, 1, 1)}, r"fails on a batch of shape \[4, 3, 8, 8\]"),
        (lambda: {"critic": nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten(0))}, r"\[8\], and must give \[4, "),
        (lambda: {"critic": Critic}, "must be a torch.nn.Module"),
        (lambda: {"critic": Critic().requires_grad_(False)}, "cannot learn"),
        (lambda: {"critic": nn.LazyLinear(1)}, "Call it once"),
        (lambda: {"critic_width": 8}, "critic_width is for relfast's critic"),
        (lambda: {"critic_terms": {"score": torch.sum}}, "cannot be named 'score'"),
    ],
)
def test_a_wrong_network_is_refused_before_anything_is_written(keywords, message):
    with pytest.raises(UserError, match=message):
        fit(**pair() | keywords())
    assert not RUN.exists()
