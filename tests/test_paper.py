"""The script that reruns the paper's tables."""

import statistics
from pathlib import Path

import numpy as np
import pytest

from benchmarks import paper
from benchmarks.published import TABLES
from relfast.runs import log
from tests.helpers import TINY_FLAGS


def table(capsys, *flags):
    np.save("data.npy", np.random.default_rng(0).integers(0, 256, (30, 16, 16, 3), dtype=np.uint8))
    assert paper.main([*flags, "--data", "data.npy", "--metric=swd", "--steps=10", *TINY_FLAGS]) == 0
    output = capsys.readouterr().out
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| c")][1:]
    return {name: cells for name, *cells in rows}, output


def test_every_cell_of_the_paper_is_there():
    assert [len(cells) for cells in TABLES.values()] == [19, 32, 19]


def test_table_4_summarises_the_last_nine_scores_and_continues_where_it_stopped(capsys):
    table(capsys, "4", "--cells", "cat256/sgan+spectral")
    rows, output = table(capsys, "4", "--cells", "cat256/sgan*")
    assert (output.count("Already finished"), output.count("\nFinished")) == (1, 1)
    scores = [line["score"] for line in log.read(Path("runs/paper/cat256/sgan+spectral/metrics.jsonl"))][1:]
    expected = [min(scores), max(scores), statistics.mean(scores), statistics.stdev(scores)]
    ours, published = rows["cat256/sgan+spectral"]
    assert len(scores) == 9
    assert [float(figure) for figure in ours.split("/")] == pytest.approx(expected, abs=0.006)
    assert published == "54.08 / 90.43 / 64.92 / 12.00"


def test_a_report_trains_nothing(capsys):
    rows, _ = table(capsys, "2", "--report")
    assert rows["cifar10/rasgan-gp"] == ["not run", "331.86"]
    assert not Path("runs").exists()
