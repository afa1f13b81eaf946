"""The preset `photos`: a critic on a frozen backbone, and the modulated generator."""

from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import relfast
from relfast import reference, train
from relfast.models.architecture import Architecture
from relfast.models.backbone import MODEL, Backbone
from relfast.runs import plan
from relfast.system.size import Size
from tests.helpers import RUN, advance, assert_near, assert_same_run, disturbed, error_of, losses, start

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
    *levels, small, patch = backbone(x)
    expected = network.forward_intermediates(2.2 * x, indices=[1, 2, 3], intermediates_only=True)
    for ours, theirs in zip(levels, expected, strict=True):
        deviation = theirs.std((0, 2, 3), correction=0, keepdim=True) + 0.1 * theirs.std()
        even = (theirs - theirs.mean((0, 2, 3), keepdim=True)) / deviation
        assert_near(ours / ours.std(), even / even.std(), 1e-3)
    assert_near(small / small.std(), F.avg_pool2d(x, 2) / F.avg_pool2d(x, 2).std(), 1e-5)
    assert_near(patch / patch.std(), x[..., 16:48, 32:64] / x[..., 16:48, 32:64].std(), 1e-5)


@pytest.mark.parametrize("loss", ["rasgan-r1r2", "rasgan-gp"])
def test_both_networks_get_autograds_gradients(stand_in, loss):
    flags = {"data": "data.npz", "preset": "photos", "backbone_weights": str(stand_in[1]), "loss": loss}
    flags |= {"conditional": "on", "batch_size": 2, "generator_width": 2, "critic_width": 2, "metric": "none"}
    run = plan.make(flags | {"augment": "none", "device": "cpu"}, None)
    step = run.step(dtype=torch.float64)
    backbone, generator, heads = run.networks.features.module, step.generator.module, step.critic.module
    disturbed(step).seek(0)
    (batch,) = step.batches.draw()
    sides = [
        backbone(x)
        for x in (batch.images.double() / 127.5 - 1, generator(batch.noise.double(), batch.labels))
    ]
    logits = [heads(side, batch.labels) for side in sides]
    points, mix, loss_d = sides, batch.mix.view(-1, 1, 1, 1), reference.discriminator_loss(*logits)
    if loss.endswith("gp"):
        points = [[mix * real + (1 - mix) * fake for real, fake in zip(*sides, strict=True)]]
    for point in points:
        leaves = [view.detach().requires_grad_() for view in point]
        slopes = torch.autograd.grad(
            sum(y.sum() for y in heads(leaves, batch.labels)), leaves, create_graph=True
        )
        norms = sum(slope.square().sum((1, 2, 3)) for slope in slopes).sqrt()
        penalty = (norms - 1) ** 2 if loss.endswith("gp") else norms**2 / 2
        loss_d = loss_d + run.config.penalty_weight * penalty.mean()
    objectives = {step.critic: loss_d, step.generator: reference.generator_loss(*logits)}
    expected = [
        torch.autograd.grad(value, x.parameters, retain_graph=True) for x, value in objectives.items()
    ]
    advance(step, [0])
    for network, gradients in zip(objectives, expected, strict=True):
        ours = network.views(network.gradient).values()
        assert_near(*(torch.cat([x.flatten() for x in side]) for side in (ours, gradients)), 1e-7)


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
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "nowhere")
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
