"""Trains variants of a recipe over several seeds for equal times, and scores each at its end.

Flags that it does not know go to every variant, as for relfast.train.
"""

import dataclasses
import shlex
import statistics
import time
from collections.abc import Sequence

import torch

from benchmarks.flags import planned
from benchmarks.report import markdown
from relfast.cli import command
from relfast.engine import accelerate
from relfast.runs import plan
from relfast.runs.scoring import Scorer
from relfast.system import hardware


def score(run: plan.Plan, seed: int) -> tuple[float, int]:
    """The score and the number of steps, at --steps or --max-seconds."""
    config = dataclasses.replace(run.config, seed=seed)
    hardware.prepare(torch.device(config.device))
    step = run._replace(config=config).step()
    if config.compile == "on":
        accelerate.compile_step(step)
    take_step, done, start = accelerate.runner(step), 0, time.perf_counter()
    while done < (config.steps or done + 1) and time.perf_counter() - start < (config.max_seconds or 1e9):
        take_step(done)
        done += 1
    return Scorer(run, step).score(done, last=False)["score"], done


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("benchmarks.variants", __doc__)
    parser.add_argument(
        "--variant", action="append", help='such as --variant="--average 0"; default: no change'
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    args, shared = parser.parse_known_args(argv)
    rows = []
    for variant in args.variant or [""]:
        run = planned(*shared, *shlex.split(variant))
        scores, steps = zip(*(score(run, seed) for seed in args.seeds), strict=True)
        rows.append(
            [variant or "as given", f"{statistics.median(steps):,.0f}", ", ".join(f"{x:.1f}" for x in scores)]
        )
        rows[-1].append(f"{statistics.mean(scores):.1f}")
        command.note(" | ".join(rows[-1]))
    print(markdown(["variant", "steps", f"{run.config.metric}, by seed", "mean"], rows))


if __name__ == "__main__":
    command.run(main)
