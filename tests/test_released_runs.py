"""Runs that a release wrote. That release also made the expected pictures and figures beside each."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import relfast
from relfast import evaluate, export, plot, sample, train
from relfast.recipes.config import Config
from relfast.runs import migrations
from relfast.system import fields
from tests.helpers import RUN, contents, losses

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))
WITH_OWN_DATA = [path for path in FIXTURES if (path / "data").exists()]


def each(fixtures):
    return pytest.mark.parametrize("released", fixtures, ids=lambda path: path.name, indirect=True)


@pytest.fixture
def released(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def assert_draws(path, expected):
    drawn = relfast.load_generator(path).sample(4).numpy().astype(int)
    assert np.abs(drawn - np.load(f"expected-{expected}.npy")).max() <= 1


@pytest.mark.curves
@each(FIXTURES)
def test_it_draws_the_same_pictures_and_continues_as_it_would_have(released):
    assert_draws(RUN, "latest")
    assert_draws(RUN / "best.safetensors", "best")
    before = losses(RUN)
    assert train.main(["--out=run", "--steps=8"]) == 0
    assert losses(RUN)[: len(before)] == before
    assert losses(RUN)[-1]["loss_d"] == pytest.approx(released["loss_d"], rel=1e-3)
    if Path("expected-continued.npy").exists():
        assert_draws(RUN, "continued")
    assert train.main(["--out=run", "--steps=9"]) == 0


@each(WITH_OWN_DATA)
def test_it_serves_every_command_and_is_left_as_it_was(released, capsys):
    before = contents(RUN)
    evaluate.main(["run", "--samples=32", "--json", "--device=cpu"])
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(released["swd"], rel=1e-3)
    plot.main(["run"])
    assert "s of training" in capsys.readouterr().out
    sample.main(["run", "--nearest", "--count=1", "--out=nearest.png"])

    generator = relfast.load_generator(RUN)
    export.main(["run", "--out=generator.onnx"])
    ((noise, labels),) = generator.inputs(4, seed=0)
    inputs = {"noise": noise.numpy()} | ({"labels": labels.numpy()} if generator.classes else {})
    (images,) = onnxruntime.InferenceSession("generator.onnx").run(None, inputs)
    assert np.abs((images + 1) * 127.5 - np.load("expected-latest.npy")).max() <= 1.5

    frozen = ["--lr-generator=0", "--steps=1", "--metric=none", "--batch-size=4", "--device=cpu"]
    flags = ["--conditional"] if generator.classes else []
    train.main(["--init-from=run", "--data=data", "--out=tuned", *frozen, *flags])
    tuned = relfast.load_generator("tuned")
    for name in generator.classes or [None]:
        # Batch norm's statistics are measured afresh, on classes in another order.
        ours, theirs = (x.sample(4, label=name).float() for x in (tuned, generator))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=3)
    assert contents(RUN) == before


@each(FIXTURES)
def test_every_setting_has_a_value_for_it(released):
    stored = json.loads((RUN / "config.json").read_text())
    upgraded = migrations.upgraded(stored, stored["format_version"], Config)
    assert not set(fields.names(Config)) - set(upgraded), "give these a line in runs/migrations.py"
