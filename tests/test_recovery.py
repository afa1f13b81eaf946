"""A run that is stopped, killed, moved or damaged."""

import errno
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

from benchmarks import kills
from relfast import evaluate, sample, train
from relfast.engine.step import Step
from relfast.recipes.config import Recipe
from relfast.runs import log
from relfast.runs.folder import RunFolder
from relfast.system import fields
from tests.helpers import (
    RUN,
    TINY_FLAGS,
    assert_same_run,
    contents,
    error_of,
    losses,
    start,
    train_tiny,
    weights,
)

pytestmark = pytest.mark.usefixtures("data")
SAVED = RUN / "checkpoints/0000002.safetensors"


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_in_two_parts_equals_one_that_never_stopped(precision):
    flags = [
        f"--precision={precision}",
        "--log-every=5",
        "--eval-every=5",
        "--lr-decay=0.01",
        "--critic-norm=spectral",
        "--augment=all",
        "--conditional",
        "--anneal=15",
        "--penalty-final=0.5",
    ]
    start("--steps=20", *flags, out=Path("whole"))
    start("--steps=10", *flags)
    train.main(["--out=run", "--steps=20"])
    assert_same_run(RUN, "whole")


@pytest.mark.parametrize("loader", ["resident", "cache"])
def test_a_run_on_any_device_is_continued_drawn_and_scored(device, loader, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    on = f"--device={device}"
    flags = [on, f"--loader={loader}", "--precision=auto", "--anneal=8", "--eval-every=3", "--log-every=3"]
    start("--steps=6", *flags, out=Path("whole"))
    start("--steps=3", *flags)
    train.main(["--out=run", "--steps=6"])
    assert_same_run(RUN, "whole")
    for mode in ("--count=4", "--nearest", "--interpolate", "--out=files"):
        sample.main(["run", on, "--count=2", mode])
    assert all(
        path.exists()
        for path in (RUN / "grid.png", RUN / "nearest.png", RUN / "interpolation.gif", Path("files"))
    )
    capsys.readouterr()
    evaluate.main(["run", on, "--samples=16", "--json"])
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(losses(RUN)[-1]["score"], rel=1e-3)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_run_continues_exactly(how):
    flags = ["--data=data.npz", "--steps=120", "--log-every=7", "--checkpoint-every=20"]
    run = Path("my run; $HOME")
    process = subprocess.Popen(
        [sys.executable, "-m", "relfast.train", *TINY_FLAGS, *flags, "--out", run],
        stdout=subprocess.PIPE,
        text=True,
    )
    while process.poll() is None and not (run / "samples/0000020.png").exists():
        time.sleep(0.01)
    time.sleep(0.03)
    process.send_signal(how)
    output = process.communicate()[0]
    assert losses(run)[-1]["step"] < 120
    if how == signal.SIGKILL:
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 9')
        train_tiny(*flags, "--out", run)
    else:
        assert process.returncode == 128 + how
        train.main(shlex.split(output.splitlines()[-1])[3:])
    train_tiny(*flags, "--out=whole")
    assert_same_run(run, "whole")


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (lambda: None, ["--loss=ralsgan"], "run was trained with --loss rasgan-gp, not ralsgan"),
        (lambda: np.savez("data.npz", np.load("data.npz")["images"][1:]), [], "other images"),
        (lambda: os.truncate(SAVED, 5000), [], "0000002.safetensors is damaged"),
        (lambda: SAVED.unlink(), [], "checkpoints is missing or empty"),
        (lambda: edit(SAVED, rb"version\": 2", rb"version\": 9"), [], "newer relfast"),
        (lambda: Path("data.npz").unlink(), [], "Give its place with --data"),
        (
            lambda: edit(RUN / "config.json", b'format_version": 2', b'format_version": 99'),
            [],
            "newer relfast",
        ),
        (lambda: edit(RUN / "config.json", b'"seed"', b"seed"), [], "config.json is not valid JSON at line"),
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


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_falls_back_on_the_one_before(capsys, damage):
    flags = ["--steps=9", "--checkpoint-every=2", "--log-every=1"]
    start(*flags, out=Path("whole"))
    start(*flags)
    assert sorted(path.name for path in SAVED.parent.iterdir()) == [
        "0000008.safetensors",
        "0000009.safetensors",
    ]
    newest = SAVED.with_stem("0000009")
    whole = newest.read_bytes()
    newest.write_bytes(
        whole[:-5000] if damage == "cut" else whole[:-5000] + bytes([whole[-5000] ^ 1]) + whole[-4999:]
    )
    start(*flags)
    assert "0000009.safetensors is damaged, so the run goes on from" in capsys.readouterr().out
    assert_same_run(RUN, "whole")


def test_a_run_killed_at_random_moments_ends_as_one_that_never_was():
    assert kills.main(["--kills=2", "--steps=75"]) == 0


def test_a_run_continues_after_it_or_its_data_has_moved():
    flags = ["--eval-every=2"]
    start("--steps=6", *flags, out=Path("whole"))
    start("--steps=2", *flags)
    Path("elsewhere").mkdir()
    for name in ("run", "data.npz"):
        Path(name).rename(Path("elsewhere", name))
    train.main(["--out=elsewhere/run", "--steps=4"])
    Path("elsewhere/data.npz").rename("renamed.npz")
    train.main(["--out=elsewhere/run", "--steps=6", "--data=renamed.npz", "--loader=cache"])
    assert_same_run("elsewhere/run", "whole")


def test_a_run_from_a_gpu_continues_without_one_and_keeps_its_recipe():
    start("--steps=2")
    edit(RUN / "config.json", b'"cpu"', b'"cuda:99"')
    before = RunFolder(RUN).read().config
    train.main(["--out=run", "--steps=4"])
    after = RunFolder(RUN).read().config
    assert after.device != "cuda:99"
    assert fields.to_json(after, Recipe) == fields.to_json(before, Recipe)


def test_a_read_only_folder_gets_a_message(monkeypatch, capsys):
    start("--steps=2")
    before, real_open = contents(RUN), os.open

    # Permissions would not stop root, and a read-only mount does.
    def guarded(path, flags, *rest, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and "run" in Path(path).parts:
            raise OSError(errno.EROFS, "Read-only file system", path)
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", guarded)
    assert "cannot write run: Read-only file system" in error_of(
        train.main, ["--out=run", "--steps=4"], capsys
    )
    assert contents(RUN) == before


def test_the_log_keeps_a_bounded_summary_of_a_long_run():
    summary = log.Summary({"step": step, "score": abs(step - 777)} for step in range(1, 50_002))
    steps = [line["step"] for line in summary.all.lines]
    assert 500 <= len(steps) <= 1001
    assert (steps[0], steps[-1], summary.best["step"]) == (1, 50_001, 777)
    assert len(set(np.diff(steps[:-1]))) == 1
