"""The headline: how long relfast's defaults take to reach the scores of the paper's recipe in stock PyTorch.

Each contender is a process of its own. Stop this at any time: the same command keeps what has finished.
Flags that it does not know go to relfast.train.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.baseline import MOST_SEEDS, SAMPLES, STALLED
from benchmarks.flags import planned
from benchmarks.report import markdown
from relfast import load_generator, scores
from relfast.cli import command
from relfast.data.images import Images
from relfast.plot import first_to_reach
from relfast.recipes.config import Config
from relfast.runs import log, plan
from relfast.runs.curves import save_curves
from relfast.runs.folder import RunFolder
from relfast.scores.metric import Generated
from relfast.system import hardware
from relfast.system.errors import UserError

_LOSSES, _PAPERS_WIDTH = ("rsgan-gp", "rasgan"), 64


class Baseline(NamedTuple):
    folder: RunFolder
    best: log.Line
    loss: str


class Race:
    def __init__(self, args: argparse.Namespace, extra: list[str], config: Config) -> None:
        self._args, self._extra, self._config = args, extra, config
        self._shared = [
            f"--data={args.data}",
            f"--metric={args.metric}",
            f"--eval-samples={config.eval_samples}",
        ]

    def _run(self, module: str, flags: list[str], **environment: str) -> None:
        environment |= {"OMP_NUM_THREADS": str(max(1, hardware.cores() // self._args.jobs))}
        arguments = [sys.executable, "-m", module, *self._shared, *flags]
        if subprocess.run(arguments, env=os.environ | environment, stdout=sys.stderr).returncode:
            raise UserError(f"{' '.join(arguments)} failed")

    def _stock(self, loss: str, width: int, seed: int) -> Baseline | None:
        folder = RunFolder(self._args.out / f"baseline-{loss}-{width}-{seed}")
        if not (folder.path / SAMPLES).exists():
            flags = [
                f"--loss={loss}",
                f"--seed={seed}",
                f"--generator-width={width}",
                f"--critic-width={width}",
            ]
            self._run(
                "benchmarks.baseline", [*flags, f"--max-seconds={self._args.seconds}", f"--out={folder.path}"]
            )
        run = log.Summary(log.read(folder.metrics))
        assert run.best
        return (
            Baseline(folder, run.best, loss)
            if run.best["score"] < STALLED * run.scored.lines[0]["score"]
            else None
        )

    def baseline(self, width: int, losses: Sequence[str]) -> Baseline:
        """The best of these losses, from the first seed on which any learns."""
        for seed in range(1, MOST_SEEDS + 1):
            with ThreadPoolExecutor(self._args.jobs) as pool:
                found = [run for run in pool.map(self._stock, losses, repeat(width), repeat(seed)) if run]
            if found:
                return min(found, key=lambda run: run.best["score"])
        raise UserError(
            f"the baseline stalls on {MOST_SEEDS} seeds in {self._args.seconds:g} s. Raise --seconds"
        )

    def ours(self, seed: int, target: float) -> RunFolder:
        """Scored often until it meets the target, and then taken on to its own end."""
        folder = RunFolder(self._args.out / f"relfast-{seed}")
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(self._args.out.absolute() / "compiled")}
        limits = [f"--steps={self._config.steps}", f"--max-seconds={self._args.seconds}"]
        flags = [*self._extra, *limits, f"--seed={seed}", f"--out={folder.path}"]
        if not (folder.metrics.exists() and first_to_reach(log.read(folder.metrics), target)):
            self._run(
                "relfast.train",
                [*flags, f"--target-score={target}", f"--eval-every={self._args.every}"],
                **caches,
            )
        self._run("relfast.train", [*flags, f"--eval-every={self._config.eval_every}"], **caches)
        return folder


def _reached(folder: RunFolder, target: float, seconds: float) -> str:
    line = first_to_reach(log.read(folder.metrics), target)
    if not line:
        return "not reached"
    training = line["train_seconds"]
    return f"{training:.0f} s ({seconds / training:.1f}x), wall {line['wall_seconds']:.0f} s"


def _confirmed(run: plan.Plan, name: str, folders: list[RunFolder]) -> list[str]:
    """The last samples under another network."""
    metric, count = scores.create(name, torch.device(run.config.device)), run.config.eval_samples
    assert metric
    reals = metric.reference(run.images, metric.reals_for(count, run.images.count))
    sets = (
        Generated(load_generator(folder.path, run.config.device))
        if folder.generator.exists()
        else Images.of(np.load(folder.path / SAMPLES).transpose(0, 2, 3, 1))
        for folder in folders
    )
    return [f"{metric.score(reals, fakes, count):.1f}" for fakes in sets]


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("benchmarks.time_to_fid", __doc__)
    parser.add_argument("data", help="32 px images, as for relfast.train")
    parser.add_argument("--metric", default="fid")
    parser.add_argument("--confirm", help="a second metric, for the last samples")
    parser.add_argument(
        "--seconds", type=float, default=1200, help="of training, at most, for each contender"
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2, 3], help="the first --jobs compile from cold"
    )
    parser.add_argument("--every", type=int, default=500, help="steps between relfast's early scores")
    parser.add_argument(
        "--jobs", type=int, default=1, help="contenders at once, with equal shares of the cores"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-fid"))
    args, extra = parser.parse_known_args(argv)
    run = planned(*extra, f"--data={args.data}", f"--metric={args.metric}")

    race = Race(args, extra, run.config)
    baselines = [race.baseline(_PAPERS_WIDTH, _LOSSES)]
    if run.config.critic_width != _PAPERS_WIDTH:  # A smaller network wins a short race by itself.
        baselines.append(race.baseline(run.config.critic_width, [baselines[0].loss]))
    target = min(baseline.best["score"] for baseline in baselines)
    with ThreadPoolExecutor(args.jobs) as pool:
        ours = list(pool.map(race.ours, args.seeds, repeat(target)))

    folders = [*(baseline.folder for baseline in baselines), *ours]
    runs = {folder.path.name: log.Summary(log.read(folder.metrics)) for folder in folders}
    columns = {"run": list(runs)}
    for best in (baseline.best for baseline in baselines):
        columns[f"to {best['score']:.1f}"] = [
            _reached(folder, best["score"], best["train_seconds"]) for folder in folders
        ]
    ends = [summary.scored.lines[-1] for summary in runs.values()]
    columns[f"last {args.metric}"] = [f"{log.quick_score(x):.1f} at {x['train_seconds']:.0f} s" for x in ends]
    if args.confirm:
        columns[f"last {args.confirm}"] = _confirmed(run, args.confirm, folders)
    print(markdown(list(columns), zip(*columns.values(), strict=True)))
    save_curves(args.out / "curves.png", runs, target)
    print(f"Curves: {args.out / 'curves.png'}")


if __name__ == "__main__":
    command.run(main)
