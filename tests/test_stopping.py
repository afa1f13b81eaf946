"""Whatever ends a run, its training is kept."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from relfast import train
from relfast.engine.step import Step
from relfast.engine.trainable import Trainable
from relfast.runs import log, tensor_file
from relfast.runs.folder import RunFolder
from relfast.runs.scoring import Scorer
from tests.helpers import RUN, TINY_FLAGS, assert_same_run, losses, start

pytestmark = pytest.mark.usefixtures("data")


def before(monkeypatch, cls, method, step, action):
    """Runs `action` once, when this method is first given this step's number."""
    real, pending = getattr(cls, method), [action]

    def patched(self, number, *rest):
        if number == step and pending:
            pending.pop()()
        return real(self, number, *rest)

    monkeypatch.setattr(cls, method, patched)


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def saved_step():
    return RunFolder(RUN).checkpoints.load().progress.step


def best_step():
    return tensor_file.load_tensors(RUN / "best.safetensors")[1]["step"]


@pytest.fixture
def improving(monkeypatch):
    monkeypatch.setattr(
        Scorer,
        "_score",
        lambda _, __, done, n, reals: {"metric": "swd", "score": 1 / done, "score_samples": n},
    )


@pytest.mark.usefixtures("improving")
@pytest.mark.parametrize("names", ["SIGHUP", "SIGUSR1", "SIGINT SIGINT", "SIGTERM SIGHUP"])
def test_a_stopped_run_saves_and_scores_its_last_step(monkeypatch, capsys, names):
    numbers = [getattr(signal, name) for name in names.split()]
    handlers = list(map(signal.getsignal, numbers))
    before(monkeypatch, Step, "seek", 4, send(*numbers))
    assert start("--steps=50") == 128 + numbers[0]
    assert saved_step() == best_step() == losses(RUN)[-1]["step"] == 5
    assert "as of step" not in capsys.readouterr().out
    assert list(map(signal.getsignal, numbers)) == handlers


@pytest.mark.parametrize("step", [4, 5, 6, 9], ids=["logged", "plain", "scored", "last"])
def test_a_signal_at_any_kind_of_step_leaves_no_trace_in_the_continued_run(monkeypatch, step):
    flags = ["--steps=9", "--log-every=4", "--eval-every=6"]
    start(*flags, out=Path("whole"))
    before(monkeypatch, Step, "seek", step - 1, send(signal.SIGTERM))
    assert start(*flags) == 128 + signal.SIGTERM
    assert start(*flags) == 0
    assert_same_run(RUN, "whole")


def test_a_signal_ends_a_long_score_and_the_best_is_not_left_as_noise(monkeypatch):
    def long_score():
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the score went on")

    monkeypatch.setattr(Scorer, "is_quick", False)
    before(monkeypatch, Scorer, "score", 3, long_score)
    start("--steps=50", "--eval-every=3")
    assert saved_step() == best_step() == 3
    start("--steps=4")
    assert [line["step"] for line in losses(RUN) if "score" in line] == [1, 3, 4]
    assert "score" in tensor_file.load_tensors(RUN / "best.safetensors")[1]


def test_a_killed_runs_best_is_its_last_save_until_that_can_be_scored(monkeypatch):
    before(monkeypatch, Step, "seek", 5, sys.exit)
    with pytest.raises(SystemExit):
        start("--steps=50", "--checkpoint-every=2")
    assert saved_step() == best_step() == 4


@pytest.mark.parametrize(
    ("cls", "method", "error"), [(Scorer, "score", torch.OutOfMemoryError), (Step, "seek", OSError)]
)
def test_a_failed_score_or_image_keeps_the_training_so_far(monkeypatch, cls, method, error):
    def fail():
        raise error("failed")

    before(monkeypatch, cls, method, 3, fail)
    with pytest.raises(error):
        start("--steps=50", "--eval-every=3")
    assert saved_step() == 3


def test_a_step_that_breaks_off_is_not_saved(monkeypatch):
    before(monkeypatch, Step, "seek", 3, lambda: monkeypatch.setattr(Trainable, "move_average", None))
    with pytest.raises(TypeError):
        start("--steps=50", "--checkpoint-every=2")
    assert saved_step() == 2


def test_a_hangup_is_ignored_under_nohup(monkeypatch):
    before(monkeypatch, Step, "seek", 1, send(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert start("--steps=3") == 0
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert saved_step() == 3


def test_a_closed_pipe_does_not_end_a_run():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert start("--steps=3") == 0
    assert saved_step() == 3


def test_a_closed_terminal_saves_the_run_and_the_shells_earlier_time_is_not_counted():
    import pty

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "relfast.train", *TINY_FLAGS, "--data=data.npz", "--out=run"]
    process = subprocess.Popen(
        ["sh", "-c", 'sleep 1; touch begun; exec "$@"', "sh", *command], stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    while process.poll() is None and not (RUN / "best.safetensors").exists():
        os.read(ours, 2**16)
    scored = (RUN / "best.safetensors").stat().st_mtime
    os.close(ours)
    time.sleep(0.2)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 128 + signal.SIGHUP
    first, *_, last = log.read(RUN / "metrics.jsonl")
    assert saved_step() == last["step"] > 1
    assert first["wall_seconds"] < scored - Path("begun").stat().st_mtime + 0.05


def test_a_run_trains_in_a_thread():
    thread = threading.Thread(target=start, args=["--steps=2"])
    thread.start()
    thread.join()
    assert saved_step() == 2


def test_a_run_with_its_own_loss_is_told_to_continue_from_python(monkeypatch, capsys):
    import relfast

    loss = relfast.CustomLoss("plain", torch.sin, torch.cos)
    before(monkeypatch, Step, "seek", 1, send(signal.SIGTERM))
    start("--steps=3", "--loss=custom", custom_loss=loss)
    call = capsys.readouterr().out.splitlines()[-1].removeprefix("Continue: ").replace("...", "loss")
    assert eval(call, {"relfast": relfast, "train": train, "loss": loss}) == 0
    assert saved_step() == 3
