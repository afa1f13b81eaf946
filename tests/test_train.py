"""The commands, as a user meets them."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import relfast
from relfast import command, info, sample, train
from relfast.runs import files, log
from relfast.runs.folder import RunFolder
from relfast.training.step import Step
from tests.helpers import TINY_FLAGS, contents, train_tiny

RUN = Path("run")


@pytest.fixture(autouse=True)
def _data():
    np.save("data.npy", np.random.default_rng(0).integers(0, 256, (30, 16, 16, 3), dtype=np.uint8))


def start(*flags, out=RUN, **options):
    return train_tiny("--data=data.npy", "--out", out, *flags, **options)


def weights(folder):
    return [files.load_tensors(folder / f"{name}.safetensors")[0] for name in ("checkpoint", "generator")]


def losses(folder):
    return [
        {k: v for k, v in line.items() if "seconds" not in k} for line in log.read(folder / "metrics.jsonl")
    ]


def error_of(main, flags, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        command.run(lambda: main(flags))
    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2
    assert line.startswith("error: ")
    return line


def test_a_run_writes_its_folder_and_says_where_the_pictures_are(capsys):
    assert train_tiny("--steps=6", "--log-every=2", "--eval-every=4", "--loss=RaSGAN-GP") == 0
    run = Path("runs/demo-rasgan-gp-1")
    names = {str(path.relative_to(run)) for path in contents(run)}
    assert names == {"config.json", "metrics.jsonl", "reals.png", "curves.png"} | {
        *(f"{name}.safetensors" for name in ("generator", "best", "checkpoint")),
        *(f"samples/000000{step}.png" for step in (1, 4, 6)),
    }
    lines = log.read(run / "metrics.jsonl")
    assert [(x["step"], x["images"], x.get("metric")) for x in lines] == [
        (1, 8, "swd"),
        (2, 16, None),
        (4, 32, "swd"),
        (6, 48, "swd"),
    ]
    assert all(0 < x["train_seconds"] < x["wall_seconds"] and x["loss_d"] > 0 < x["loss_g"] for x in lines)
    assert files.load_tensors(run / "best.safetensors")[1]["score"] == min(
        x.get("score", np.inf) for x in lines
    )
    config = json.loads((run / "config.json").read_text())
    assert (config["loss"], config["format_version"]) == ("rasgan-gp", 1)
    assert "auto" not in config.values()
    assert f"Pictures: {run}/samples/0000006.png" in capsys.readouterr().out


def test_the_default_recipe_learns_the_demo_set():
    assert train.main(["--steps=600", "--out=run", "--device=cpu"]) == 0
    scores = [line["score"] for line in losses(RUN) if "score" in line]
    assert scores[-1] < scores[0] / 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_in_two_parts_equals_one_that_never_stopped(precision):
    flags = [
        f"--precision={precision}",
        "--log-every=5",
        "--eval-every=5",
        "--lr-decay=0.01",
        "--critic-norm=spectral",
    ]
    start("--steps=20", *flags, out=Path("whole"))
    start("--steps=10", *flags)
    train.main(["--out=run", "--steps=20"])
    torch.testing.assert_close(weights(RUN), weights(Path("whole")), rtol=0, atol=0)
    assert losses(RUN) == losses(Path("whole"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_run_continues_exactly(how):
    flags = ["--data=data.npy", "--steps=400", "--log-every=7", "--checkpoint-every=100"]
    run = Path("my run; $HOME")
    process = subprocess.Popen(
        [sys.executable, "-m", "relfast.train", *TINY_FLAGS, *flags, "--out", run],
        stdout=subprocess.PIPE,
        text=True,
    )
    while process.poll() is None and not (run / "samples/0000100.png").exists():
        time.sleep(0.01)
    time.sleep(0.1)
    process.send_signal(how)
    output = process.communicate()[0]
    assert losses(run)[-1]["step"] < 400
    if how == signal.SIGKILL:
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 9')
        train_tiny(*flags, "--out", run)
    else:
        assert process.returncode == 128 + how
        train.main(shlex.split(output.splitlines()[-1])[4:])
    train_tiny(*flags, "--out=whole")
    torch.testing.assert_close(weights(run), weights(Path("whole")), rtol=0, atol=0)
    assert losses(run) == losses(Path("whole"))


def test_scoring_does_not_change_a_run():
    start("--steps=6", "--eval-every=1")
    start("--steps=6", "--metric=none", out=Path("unscored"))
    torch.testing.assert_close(weights(RUN), weights(Path("unscored")), rtol=0, atol=0)


def test_a_run_stops_at_the_first_limit_and_can_be_extended_past_it(capsys):
    start("--target-score=1e6")
    assert losses(RUN)[-1]["step"] == 1
    train.main(["--out=run"])
    assert "Already finished at step 1" in capsys.readouterr().out
    train.main(["--out=run", "--max-seconds=0.5"])
    last = log.read(RUN / "metrics.jsonl")[-1]
    assert last["train_seconds"] >= 0.5
    assert "score" in last
    train.main(["--out=run", f"--steps={last['step'] + 2}"])
    assert losses(RUN)[-1]["step"] == last["step"] + 2


def test_fewer_images_than_a_batch_train():
    np.save("data.npy", np.load("data.npy")[:1, :, :, 0])
    start("--steps=2")
    assert relfast.load_generator(RUN).sample(2).shape == (2, 1, 16, 16)


def test_custom_functions_train_from_python():
    start("--steps=2", "--loss=custom-r1", custom_loss=relfast.CustomLoss("plain", torch.sin, torch.cos))
    assert losses(RUN)[0]["loss_d"] == pytest.approx(1, abs=0.3)


def test_a_dry_run_prints_the_settings_and_writes_nothing(tmp_path, capsys):
    before = contents(tmp_path)
    train.main(
        [
            "--preset=paper-cat64",
            "--loss=ralsgan",
            "--batch-size=8",
            "--data=data.npy",
            "--dry-run",
            "--out=run",
        ]
    )
    settings = json.loads(capsys.readouterr().out)
    assert [settings[name] for name in ("size", "batch_size", "loss_weight", "images")] == [
        "64x64",
        8,
        0.5,
        30,
    ]
    assert contents(tmp_path) == before
    assert not RUN.exists()


@pytest.mark.parametrize(
    ("limit", "choice"), [("--steps=100", "off"), ("--steps=100000", "on"), ("--max-seconds=60", "off")]
)
def test_only_a_long_run_is_compiled(capsys, limit, choice):
    train.main(["--preset=paper-cifar10", "--data=data.npy", "--dry-run", limit])
    assert json.loads(capsys.readouterr().out)["compile"] == choice


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss rasgan_gpp", "unknown loss 'rasgan_gpp'. Did you mean 'rasgan-gp'?"),
        ("--loss custom", "custom_loss"),
        ("--preset paper", "unknown preset"),
        ("--data missing.npz", "missing.npz: no such file"),
        ("--data other/notes.txt", "not a .npy or .npz"),
        ("--data other/broken.npy", "cannot read other/broken.npy"),
        ("--steps 0", "--steps must be at least 1"),
        ("--steps 1.5", "--steps: invalid int"),
        ("--batch-size -4", "--batch-size must be at least 2"),
        ("--lr-critic nan", "finite"),
        ("--beta2 1", "at most"),
        ("--size 100", "nearest is 96x96"),
        ("--size 0", "nearest is 16x16"),
        ("--size big", "invalid size"),
        ("--channels 2", "1 or 3"),
        ("--precision fp8", "unknown --precision"),
        ("--device cuda:99", "GPUs"),
        ("--device tpu", "--device must be"),
        ("--metric fd:", "unknown metric"),
        ("--metric fd:nothing", "unknown timm model"),
        ("--eval-samples 50000", "at most 16384"),
        ("--metric none --target-score 3", "needs a score"),
        ("--size 1024 --batch-size 60000", "lower --batch-size"),
        ("--stpes 3", "unrecognized"),
        ("--out other", "holds something other than a run"),
        ("--out other/notes.txt", "is a file"),
        ("--out other/notes.txt/run", "Not a directory"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_is_written(tmp_path, capsys, flags, message):
    Path("other").mkdir()
    for name, text in {"notes.txt": "mine", "broken.npy": "no array", "config.json": '{"lr": 1}'}.items():
        Path("other", name).write_text(text)
    before = set(tmp_path.rglob("*")), contents(tmp_path)
    assert message in error_of(train.main, flags.split(), capsys)
    assert (set(tmp_path.rglob("*")), contents(tmp_path)) == before


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (lambda: None, ["--loss=ralsgan"], "run was trained with --loss rasgan-gp, not ralsgan"),
        (lambda: np.save("data.npy", np.load("data.npy")[1:]), [], "other images"),
        (lambda: os.truncate(RUN / "checkpoint.safetensors", 5000), [], "checkpoint.safetensors is damaged"),
        (lambda: (RUN / "checkpoint.safetensors").unlink(), [], "checkpoint.safetensors is missing"),
        (lambda: edit(RUN / "config.json", b'version": 1', b'version": 99'), [], "newer relfast"),
        (lambda: edit(RUN / "config.json", b'"seed"', b"seed"), [], "config.json is missing or damaged"),
        (lambda: edit(RUN / "config.json", b'"noise": 128', b'"noise": 64'), [], "does not fit"),
    ],
)
def test_a_run_that_cannot_be_continued_is_left_as_it_is(capsys, damage, flags, message):
    start("--steps=2")
    damage()
    before = contents(RUN)
    assert message in error_of(train.main, ["--out=run", "--steps=4", *flags], capsys)
    assert contents(RUN) == before


def test_two_runs_cannot_share_a_folder(capsys):
    with RunFolder(RUN).locked():
        assert "another run" in error_of(lambda _: start("--steps=2"), [], capsys)
    assert start("--steps=2") == 0


def test_a_full_disk_keeps_the_last_save(monkeypatch, capsys):
    start("--steps=2")
    before = weights(RUN)

    def sync(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    assert "No space left" in error_of(train.main, ["--out=run", "--steps=4"], capsys)
    torch.testing.assert_close(weights(RUN), before, rtol=0, atol=0)
    assert not list(RUN.rglob("*.partial"))


@pytest.mark.parametrize(
    "flags", [["--steps=500"], ["--steps=500", "--checkpoint-every=1"], ["--steps=8"]], ids=str
)
def test_a_diverged_run_stops_and_keeps_its_last_good_save(monkeypatch, capsys, flags):
    start("--steps=2")
    before, seek = weights(RUN), Step.seek

    def poisoned(self, number):
        self.generator.master.fill_(1e30)
        self.generator.refresh()
        seek(self, number)

    monkeypatch.setattr(Step, "seek", poisoned)
    assert "diverged" in error_of(train.main, ["--out=run", *flags], capsys)
    torch.testing.assert_close(weights(RUN), before, rtol=0, atol=0)


def test_sample_draws_what_load_generator_does(capsys):
    start("--steps=2")
    sample.main(["run", "--count=5", "--seed=3", "--out=new/grid.png", "--device=cpu"])
    picture = np.asarray(Image.open("new/grid.png"))
    assert picture.shape == (2 * 66 + 2, 3 * 66 + 2, 3)
    assert np.array_equal(
        picture[68:132:4, 68:132:4], relfast.load_generator(RUN).sample(5, seed=3)[4].permute(1, 2, 0)
    )
    for flags, message in [
        ("nowhere", "does not exist"),
        ("run/checkpoint.safetensors", "does not hold a generator"),
        ("data.npy", "was not written by relfast"),
        ("run --count 0", "--count must be"),
        ("run --count 99999999", "--count must be"),
        ("run --seed -1", "seed at least 0"),
        ("run --out run/config.json", "must end in"),
    ]:
        assert message in error_of(sample.main, flags.split(), capsys)


def test_info_reports_the_build(capsys):
    info.main([])
    facts = {
        key: value.strip()
        for key, value in (line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    }
    assert torch.__version__.startswith(facts["torch"])
    assert facts["fused ops on cpu"] == "working"
