"""`--init-from`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from relfast import train
from tests.helpers import RUN, error_of, losses, start, weights

pytestmark = pytest.mark.usefixtures("data")
FROZEN = ["--lr-critic=0", "--lr-generator=0", "--steps=1", "--average=0"]
TUNED = Path("tuned")


@pytest.mark.parametrize(
    ("old", "new", "norm"),
    [
        ("", "--loss=wgan", "spectral"),
        ("", "--critic-norm=spectral", "spectral"),
        ("--loss=wgan", "", "none"),
        ("--loss=wgan --critic-norm=none", "--loss=wgan", "none"),
        ("--loss=wgan --critic-norm=none", "--loss=hinge --preset=paper-cat64", "spectral"),
        ("--critic-norm=batch", "--loss=wgan", "batch"),
    ],
)
def test_another_loss_gets_the_norm_of_a_new_run(capsys, old, new, norm):
    start("--steps=1", "--metric=none", *old.split())
    capsys.readouterr()
    start("--init-from=run", "--dry-run", *new.split(), out=TUNED)
    assert json.loads(capsys.readouterr().out)["critic_norm"] == norm


def test_a_critic_that_loses_its_spectral_norm_stays_the_same_function():
    start(*FROZEN, "--loss=rasgan")
    start(*FROZEN, "--init-from=run", "--loss=rasgan-gp", out=TUNED)
    first = weights(TUNED)[0]["critic.weights.0.weight"]
    assert torch.linalg.matrix_norm(first.flatten(1), 2) == pytest.approx(1, rel=0.05)
    assert losses(TUNED)[0]["logit_real"] == pytest.approx(losses(RUN)[0]["logit_real"], rel=0.02)


@pytest.mark.parametrize(("arch", "axis"), [("dcgan", 0), ("standard", 1)])
def test_a_class_starts_from_the_old_one_of_its_name(data, arch, axis):
    start("--steps=3", "--conditional", "--average=0", f"--arch={arch}")
    np.savez("other.npz", images=data, labels=np.array(["ant", "bee", "cat"] * 10))
    start(*FROZEN, "--init-from=run", "--conditional", "--data=other.npz", out=TUNED)
    old, new = weights(RUN)[0], weights(TUNED)[0]
    (projection,) = (name for name in old if name.startswith("critic.weights") and "projection" in name)
    # The cat keeps its own, the ant takes the dog's, and the bee starts afresh.
    assert torch.equal(new[projection][[2, 0]], old[projection])
    assert not new[projection][1].any()
    stems = [state["generator.weights.0.weight"].movedim(axis, 0) for state in (new, old)]
    assert torch.equal(stems[0][[*range(128), 130, 128]], stems[1])


def test_init_from_is_advised_only_where_it_will_be_accepted(capsys):
    start("--steps=1")
    assert "--init-from" not in error_of(train.main, ["--out=run", "--size=24"], capsys)
    advice = error_of(train.main, ["--out=run", "--loss=hinge", "--size=32"], capsys)
    flags = shlex.split(advice.split(" add ")[1].removesuffix(" to keep its weights"))
    train.main([*flags, "--loss=hinge", "--size=32", "--out=tuned", "--dry-run"])
    assert json.loads(capsys.readouterr().out)["images"] == 30


@pytest.mark.parametrize(
    ("arch", "kept"),
    [
        ("dcgan", {"generator.weights.4.weight": "4.weight", "critic.weights.6.weight": "2.weight"}),
        ("resnet", {"generator.weights.3.weight": "3.weight", "critic.weights.9.weight": "3.weight"}),
    ],
)
def test_a_grown_network_has_the_old_layers_at_their_resolutions(arch, kept):
    start("--steps=2", "--average=0", f"--arch={arch}", "--conditional")
    old = weights(RUN)[0]
    start(*FROZEN, "--init-from=run", "--size=64", out=TUNED)
    new = weights(TUNED)[0]
    for name, layer in kept.items():
        theirs = old[f"{name.split('.')[0]}.weights.{layer}"]
        assert torch.equal(new[name][: len(theirs), : theirs.shape[1]], theirs)


@pytest.mark.parametrize(("arch", "sizes"), [("dcgan", "16x16 or 32x32 or"), ("standard", "16x16, and")])
def test_a_size_that_cannot_be_grown_to_names_those_that_can(capsys, arch, sizes):
    start("--steps=1", f"--arch={arch}")
    assert f"--size {sizes}" in error_of(train.main, ["--init-from=run", "--size=48"], capsys)
