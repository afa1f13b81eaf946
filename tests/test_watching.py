"""What a run shows and says, before it starts and as it goes."""

import itertools
import json
import time
from pathlib import Path

import pytest

from relfast import train
from relfast.recipes.config import Config
from relfast.runs import curves, forecast, log, picture_clock
from relfast.runs.checkpoints import Checkpoints
from relfast.runs.display import Display
from relfast.runs.folder import RunFolder
from tests.helpers import RUN, assert_same_run, start

pytestmark = pytest.mark.usefixtures("data")


@pytest.fixture
def always_due(monkeypatch):
    return lambda: monkeypatch.setattr(picture_clock.PictureClock, "is_due", lambda *_: True)


@pytest.mark.parametrize("flags", [[], ["--conditional", "--generator-norm=spectral"]], ids=str)
def test_pictures_by_the_clock_change_neither_the_weights_nor_the_log(always_due, flags):
    start("--steps=5", *flags, out="plain")
    always_due()
    start("--steps=5", *flags)
    assert list(RunFolder(Path("plain")).grids()) == [1, 5]
    assert list(RunFolder(RUN).grids()) == [1, 2, 3, 4, 5]
    assert_same_run(RUN, "plain")


@pytest.mark.curves
def test_the_curves_and_the_latest_grid_reach_a_step_that_is_not_logged(always_due, monkeypatch):
    seen = []

    def save_curves(path, runs):
        (shown,) = runs.values()
        step = shown.all.lines[-1]["step"]
        seen.append((step, (RUN / "latest.png").read_bytes() == RunFolder(RUN).grid(step).read_bytes()))

    always_due()
    monkeypatch.setattr(curves, "save_curves", save_curves)
    start("--steps=3")
    assert seen == [(1, True), (2, True), (3, True)]
    assert [line["step"] for line in log.read(RUN / "metrics.jsonl")] == [1, 3]


@pytest.mark.parametrize("took", [0.1, 6])
def test_pictures_come_soon_and_then_ever_more_rarely_and_take_little_of_a_run(took):
    clock, times = picture_clock.PictureClock(0), []
    for second in range(3600):
        if clock.is_due(second):
            times.append(second)
            clock.note_drawn(second, took)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[0] <= 15
    assert times[1] <= 45
    assert gaps == sorted(gaps)
    assert 300 < gaps[-1] <= 600
    assert took * len(times) < 0.05 * 3600


def test_a_score_is_printed_once_and_not_with_later_steps(capsys, monkeypatch):
    monkeypatch.setattr("relfast.runs.display.SECONDS_BETWEEN_LINES", -1)
    display = Display(Config(steps=30, metric="swd"), 1, 0, 0)
    display.update(10, 0.1, score=51)
    display.update(20, 0.2)
    assert capsys.readouterr().out.splitlines() == ["step 10/30  swd 51.0", "step 20/30"]


@pytest.mark.parametrize(
    ("steps", "left", "is_long"), [(601, "20 min 0 s", False), (5401, "3 h 0 min", True)]
)
def test_the_first_seconds_give_the_time_that_is_left(capsys, steps, left, is_long):
    Display(Config(steps=steps), 1, 0, 0).update(1, 2.0)
    said = capsys.readouterr().out
    assert left in said
    assert ("--max-seconds" in said) == is_long


def test_a_dry_run_says_in_words_what_will_happen_beside_its_json(capsys, monkeypatch):
    monkeypatch.setattr(forecast, "_step_seconds", lambda *_: 2.0)

    def words(*flags):
        capsys.readouterr()
        start("--dry-run", *flags)
        printed = capsys.readouterr()
        assert f"Memory: about {json.loads(printed.out)['memory_gb']} GB" in printed.err
        return printed.err

    said = words("--steps=5400")
    for part in ("30 images at 16x16", "preset fast", "5,400 steps, which should take about 3 hours"):
        assert part in said
    assert "--max-seconds" in said
    assert "--max-seconds" not in words("--steps=600")
    assert "Length: 2 h 0 min of training\n" in words("--max-seconds=7200")
    start("--steps=3")
    assert "after step 3, the rest should take about 2 minutes" in words("--steps=63")


def test_a_run_of_hours_says_so_before_its_first_step(capsys, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("relfast.runs.loop.Loop.run", stop)
    with pytest.raises(KeyboardInterrupt):
        train.main(["--data=data.npz", "--preset=paper-cifar10", "--steps=100000000", "--compile=off"])
    assert "start a new one with --max-seconds" in capsys.readouterr().out


def test_the_last_step_is_saved_once_and_the_time_of_its_score_is_kept(monkeypatch):
    saves, save = [], Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda *args: (saves.append(args[2].step), save(*args)))
    with monkeypatch.context() as slow:
        slow.setattr("relfast.runs.scoring.Scorer.score", lambda *_: time.sleep(0.3) or {})
        start("--steps=1")
    start("--steps=2")
    first, second = (line["wall_seconds"] for line in log.read(RUN / "metrics.jsonl"))
    assert saves == [1, 2]
    assert second > first
