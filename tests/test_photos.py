"""The preset `photos`: a critic on a frozen backbone, and the modulated generator."""

from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import relfast
from relfast import evaluate, plot, reference, train
from relfast.engine import accelerate
from relfast.models.architecture import Architecture
from relfast.models.backbone import MODEL, Backbone, _patches, views
from relfast.models.modulated import Generator
from relfast.runs import plan
from relfast.system.size import Size
from tests.helpers import (
    RUN,
    advance,
    assert_near,
    assert_same_run,
    disturbed,
    error_of,
    losses,
    start,
    weights,
)

pytestmark = pytest.mark.usefixtures("data")


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """timm's network with random weights and statistics, and its file."""
    torch.manual_seed(0)
    network, path = (
        timm.create_model(MODEL, zero_init_last=False),
        tmp_path_factory.mktemp("w") / "w.safetensors",
    )
    network(torch.randn(8, 3, 32, 32))
    save_file(network.state_dict(), path)
    return network.eval(), path


@pytest.fixture
def photos(stand_in):
    return ["--preset=photos", f"--backbone-weights={stand_in[1]}"]


@torch.no_grad()
def test_the_backbones_features_are_timms_evened_out(stand_in):
    network, x = stand_in[0], torch.rand(4, 3, 64, 96) * 2 - 1
    backbone = Backbone(Architecture(arch="modulated", size=Size(96, 64)))
    backbone.resnet.load_state_dict(network.state_dict(), strict=False)
    backbone.freeze([x])
    small, *levels, _ = backbone(x)
    first, *others = network.forward_intermediates(2.2 * x, indices=[1, 2, 3], intermediates_only=True)
    for ours, theirs in zip(levels, [F.avg_pool2d(first, 2), *others], strict=True):
        deviation = theirs.std((0, 2, 3), correction=0, keepdim=True) + 0.1 * theirs.std()
        even = (theirs - theirs.mean((0, 2, 3), keepdim=True)) / deviation
        assert_near(ours / ours.std(), even / even.std(), 1e-3)
    assert_near(small / small.std(), F.avg_pool2d(x, 2) / F.avg_pool2d(x, 2).std(), 1e-5)


@pytest.mark.parametrize("size", [Size(16, 28), Size(80, 64), Size(192, 256), Size(384, 384)], ids=str)
@torch.no_grad()
def test_the_views_have_the_shapes_that_their_heads_expect(size):
    a, x = Architecture(arch="modulated", size=size, channels=1), torch.rand(2, 1, size.height, size.width)
    backbone = Backbone(a)
    backbone.freeze([x])
    assert [view.shape[1:] for view in backbone(x)] == [view[:3] for view in views(a)]


def test_patches_are_whole_and_reach_every_corner():
    places = torch.arange(40 * 48.0).view(1, 1, 40, 48)
    patches = _patches(places.expand(200, -1, -1, -1), 32)
    assert (patches - patches[:, :, :1, :1] == places[..., :32, :32]).all()
    assert set(patches[:, 0, 0, 0].tolist()) >= {0, 16, 8 * 48, 8 * 48 + 16}


@pytest.mark.parametrize("loss", ["rasgan-r1r2", "rasgan-gp"])
def test_both_networks_get_autograds_gradients(stand_in, loss):
    flags = {"data": "data.npz", "preset": "photos", "backbone_weights": str(stand_in[1]), "loss": loss}
    flags |= {"conditional": "on", "batch_size": 2, "generator_width": 2, "critic_width": 2, "metric": "none"}
    run = plan.make(flags | {"augment": "none", "device": "cpu", "size": Size(40, 40)}, None)
    step = run.step(dtype=torch.float64)
    backbone, generator, heads = run.networks.features.module, step.generator.module, step.critic.module
    disturbed(step).seek(0)
    (batch,) = step.batches.draw()
    fakes = backbone(generator(batch.noise.double(), batch.labels))  # The fakes' patches are drawn first.
    sides = [backbone(batch.images.double() / 127.5 - 1), fakes]
    logits = [heads(side, batch.labels) for side in sides]
    points, mix, loss_d = sides, batch.mix.view(-1, 1, 1, 1), reference.discriminator_loss(*logits)
    if loss.endswith("gp"):
        points = [[mix * real + (1 - mix) * fake for real, fake in zip(*sides, strict=True)]]
    for point in points:
        for head, view in zip(heads, point, strict=True):
            x = view.detach().requires_grad_()
            (slope,) = torch.autograd.grad(head(x, batch.labels).sum(), x, create_graph=True)
            norms = slope.flatten(1).norm(dim=1)
            penalty = (norms - 1) ** 2 if loss.endswith("gp") else norms**2 / 2
            loss_d = loss_d + run.config.penalty_weight * penalty.mean() / len(heads)
    objectives = {step.critic: loss_d, step.generator: reference.generator_loss(*logits)}
    expected = [
        torch.autograd.grad(value, x.parameters, retain_graph=True) for x, value in objectives.items()
    ]
    advance(step, [0])
    for network, gradients in zip(objectives, expected, strict=True):
        ours = network.views(network.gradient).values()
        assert_near(*(torch.cat([x.flatten() for x in side]) for side in (ours, gradients)), 1e-7)


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True], ids=["plain", "compiled"])
def test_a_replayed_step_sees_the_patches_that_an_eager_one_does(stand_in, compiles):
    flags = {"data": "data.npz", "backbone_weights": str(stand_in[1]), "size": Size(64, 64), "metric": "none"}
    step = plan.make(flags | {"conditional": "on", "precision": "fp32"}, None).step()
    take_step, problems = accelerate.checked(step, compiles)
    assert accelerate.GRAPH in problems
    assert not any(problems.values()), problems
    for number in range(260):
        take_step(number)
    assert step.skipped_updates(260) == 0


@pytest.mark.parametrize(
    "flags", ["--channels=1 --loss=hinge", "--channels=4 --size=96x64 --precision=bf16", "--conditional"]
)
def test_each_kind_of_image_trains_and_continues_exactly(photos, flags):
    flags = [*photos, *flags.split(), "--eval-every=2", "--eval-samples=4"]
    start("--steps=3", *flags, out=Path("whole"))
    start("--steps=2", *flags)
    train.main(["--out=run", "--steps=3"])
    assert_same_run(RUN, "whole")
    assert losses(RUN)[-1]["skipped_updates"] == 0


def test_the_backbone_is_checked_first_and_is_not_needed_for_drawing(photos, stand_in, capsys, monkeypatch):
    assert "--backbone-weights takes a file" in error_of(lambda _: start("--preset=photos"), [], capsys)
    assert not RUN.exists()

    start("--steps=1", *photos)
    start("--steps=1", "--init-from=run", out=Path("tuned"))
    assert "--preset photos, not fast" in error_of(train.main, ["--init-from=run", "--preset=fast"], capsys)
    save_file({name: x + 1 for name, x in stand_in[0].state_dict().items()}, "other.safetensors")
    flags = ["--out=run", "--steps=2", "--backbone-weights=other.safetensors"]
    assert "is not the backbone that the run's critic was trained on" in error_of(train.main, flags, capsys)
    monkeypatch.setattr(Backbone, "__init__", None)
    assert relfast.load_generator("tuned").sample(2).shape == (2, 3, 16, 16)


def test_a_grown_run_starts_with_the_same_pictures_and_heads(photos):
    start("--steps=3", "--size=128", "--metric=none", "--conditional", *photos)
    frozen = ["--lr-critic=0", "--lr-generator=0", "--steps=1", "--metric=none", "--conditional"]
    start("--init-from=run", "--size=256", *frozen, out=Path("grown"))
    small, large = (relfast.load_generator(run).sample(4).float() for run in ("run", "grown"))
    assert small.std() > 10
    assert (F.avg_pool2d(large, 2) - blurred(small)).abs().mean() < 0.2 * small.std()
    old, new = weights(RUN)[0], weights(Path("grown"))[0]
    heads = [name for name in old if name.startswith("critic.weights")]
    assert all(torch.equal(new[name], old[name]) for name in heads)
    assert any(name.startswith("critic.weights") and name not in old for name in new)


def blurred(images):
    return F.avg_pool2d(F.interpolate(images, scale_factor=2, mode="bilinear"), 2)


@torch.no_grad()
def test_the_finest_stages_draw_no_grid_on_a_flat_input():
    doubling = Generator(Architecture(arch="modulated", size=Size(256, 256))).stages[-1].double_size
    inside = doubling(torch.randn(1, 64, 1, 1).expand(-1, -1, 6, 6))[..., 1:-1, 1:-1]
    assert_near(inside, inside[..., :1, :1].expand_as(inside), 1e-5)


def planned(side=64, **flags):
    images = torch.zeros(8, 3, side, side, dtype=torch.uint8)
    return plan.make({"data": images, "device": "cpu", "metric": "none", **flags}, None).config


@pytest.mark.parametrize(
    ("flags", "preset", "loss"),
    [
        ({}, "photos", "rasgan-r1r2"),
        ({"loss": "rasgan-gp", "batch_size": 8}, "photos", "rasgan-gp"),
        ({"side": 48}, "fast", "rasgan-gp"),
        ({"size": Size(32, 32)}, "fast", "rasgan-gp"),
        ({"data": "demo", "size": Size(64, 64)}, "fast", "rasgan-gp"),
        ({"loss": "hinge"}, "fast", "hinge"),
        ({"arch": "resnet"}, "fast", "rasgan-gp"),
        ({"pack": 2}, "fast", "rasgan-gp"),
        ({"critic_updates": 2}, "fast", "rasgan-gp"),
    ],
    ids=str,
)
def test_the_preset_follows_the_data_and_the_flags(stand_in, monkeypatch, flags, preset, loss):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: stand_in[1])
    config = planned(**flags)
    assert (config.preset, config.loss) == (preset, loss)
    assert (config.backbone_digest is not None) == (preset == "photos")


def test_without_the_weights_a_new_run_says_so_and_judges_pixels(capsys):
    config = planned(side=300)
    assert (config.preset, config.backbone, config.size) == ("fast", "none", Size(128, 128))
    assert "Using --preset fast" in capsys.readouterr().err


def test_a_score_by_an_imagenet_network_comes_with_its_warning(photos, stand_in, capsys):
    metric = [f"--metric=fd:{MODEL}", f"--metric-weights={stand_in[1]}"]
    start("--steps=1", "--eval-samples=2", *photos, *metric)
    assert capsys.readouterr().out.count("flatters") == 2  # At the start, and beside the last score.
    for main, flags, warns in (
        (evaluate.main, ["--samples=2"], True),
        (evaluate.main, ["--samples=2", "--metric=swd"], False),
        (plot.main, [], True),
    ):
        main(["run", *flags])
        assert ("flatters" in capsys.readouterr().err) == warns
