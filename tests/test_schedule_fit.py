"""A new run's schedule fits its length."""

import itertools
import json
from pathlib import Path

import pytest

from relfast import train
from relfast.engine import pace
from tests.helpers import RUN, TINY_FLAGS, assert_same_run, tiny_step

pytestmark = pytest.mark.usefixtures("data")


def recorded(*flags, out=RUN):
    tiny = [flag for flag in TINY_FLAGS if not flag.startswith("--anneal")]
    train.main([*tiny, "--data=data.npz", "--metric=none", f"--out={out}", *flags])
    return json.loads(Path(out, "config.json").read_text())


@pytest.mark.parametrize(("flags", "anneal"), [("", 3), ("--anneal=7", 7), ("--preset=paper-cifar10", 0)])
def test_it_fits_the_steps_and_stays_when_the_run_is_extended(flags, anneal):
    assert recorded("--steps=3", *flags.split())["anneal"] == anneal
    assert recorded("--steps=4")["anneal"] == anneal


def test_a_short_fine_tuning_is_not_all_warm_up():
    recorded("--steps=1")
    assert recorded("--init-from=run", "--steps=20", out="tuned")["warm_up"] == 2


def test_it_fits_the_seconds_and_the_record_gives_the_same_run(monkeypatch):
    timed = pace.seconds_a_step
    slow_clock = itertools.count(step=200).__next__
    monkeypatch.setattr(pace, "seconds_a_step", lambda *arguments: timed(*arguments, slow_clock))
    assert recorded("--max-seconds=600", "--steps=5")["anneal"] == 3
    recorded("--anneal=3", "--steps=5", out="given")
    assert_same_run(RUN, "given")


def test_the_first_step_does_not_count_towards_the_pace():
    taken = []
    ticks = itertools.accumulate([0, 50, 0, 2, 0, 9])
    assert pace.seconds_a_step(tiny_step(), taken.append, 10, lambda: next(ticks)) == 3
    assert taken == [0, 1, 2, 3, 4]
