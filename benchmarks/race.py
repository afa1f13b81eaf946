"""The headline: how soon the defaults reach, on photos, the scores that two baselines have at their end.

Each contender is a process with one thread. Its clock counts only training, and on a CPU only its own share
of that. Stop this at any time: the same command keeps what has finished. Flags that it does not know go to
the defaults.
"""

import argparse
import hashlib
import json
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.flags import planned
from benchmarks.judge import Judge
from benchmarks.projected import Projected
from benchmarks.report import markdown
from relfast.cli import command
from relfast.engine import accelerate, pace
from relfast.recipes import schedule
from relfast.runs import pictures
from relfast.runs.log import Line
from relfast.runs.plan import Plan
from relfast.runs.scoring import Scorer
from relfast.system import hardware

_BASELINES = ("pixels", "stock")
# The defaults are also scored when just under these shares of the time have passed.
_MARKS = (1 / 60, 1 / 30, 1 / 15, 1 / 8, 1 / 4)
_STEPS_AT_ONCE = {"cpu": 1, "cuda": 10}


def _clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Relfast:
    def __init__(self, run: Plan) -> None:
        self._step, self._done = run.step(), 0
        self._scorer, self._config = Scorer(run, self._step), run.config
        self._take_step, _ = accelerate.prepare(self._step, run.config.compile == "on")

    def fit_schedule(self, seconds: float) -> None:
        clock, budget = partial(_clock, self._step.device), min(3, seconds / 100)
        steps = seconds / pace.seconds_a_step(self._step, self._take_step, budget, clock)
        config = schedule.fitted(self._config, steps, chosen=())
        self._step.schedule.replace(partial(schedule.schedule, config))

    def step(self, progress: float) -> None:
        self._take_step(self._done)
        self._done += 1

    def sample(self, count: int) -> Tensor:
        return self._scorer.sampler(self._done).sample(count, seed=1)


def _race(name: str, seed: int, args: argparse.Namespace, extra: list[str]) -> list[Line]:
    flags = [f"--{flag}={vars(args)[flag]}" for flag in ("data", "size", "device")]
    budget = (name == "defaults" and args.own_seconds) or args.seconds
    flags += [f"--max-seconds={budget}", *(extra if name == "defaults" else ["--preset=fast"])]
    path = (
        args.out
        / f"{name}-{seed}-{hashlib.sha256(repr([flags, args.samples]).encode()).hexdigest()[:8]}.json"
    )
    if path.exists():
        return json.loads(path.read_bytes())
    torch.set_num_threads(1)
    hardware.prepare(device := hardware.choose_device(args.device))
    run = planned(*flags, f"--seed={seed}", "--metric=none")
    contender: Projected | Relfast
    if name == "stock":
        images = torch.from_numpy(run.images.all()).to(device).permute(0, 3, 1, 2)
        contender = Projected(images, seed, compiled=images.is_cuda)
    else:
        contender = Relfast(run)
        contender.fit_schedule(budget)
    judge, lines, steps, seconds = Judge(run.images, device, args.samples), [], 0, 0.0
    for mark in [*(0.98 * x for x in _MARKS if name == "defaults" and not args.ends_only), 1]:
        while seconds < mark * budget:
            start = _clock(device)
            for _ in range(_STEPS_AT_ONCE[device.type]):
                contender.step(seconds / budget)
            steps, seconds = steps + _STEPS_AT_ONCE[device.type], seconds + _clock(device) - start
        samples = contender.sample(args.samples)
        lines.append({"seconds": seconds, "steps": steps, **judge.scores(samples)})
        command.note(f"{name}, seed {seed}: {lines[-1]}")
    pictures.save(path.with_suffix(".png"), pictures.grid(samples[:64]))
    path.write_text(json.dumps(lines))
    return lines


def _reached(lines: list[Line], baseline: Line) -> str:
    first = next((line for line in lines if line["distance"] <= baseline["distance"]), None)
    return (
        f"{first['seconds']:.3g} s ({baseline['seconds'] / first['seconds']:.0f}x)"
        if first
        else "not reached"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("benchmarks.race", __doc__)
    parser.add_argument("data", help="colour photos, as for relfast.train")
    parser.add_argument("--seconds", type=float, default=1200, help="of training, for each contender")
    parser.add_argument("--own-seconds", type=float, help="fewer than that, for the defaults")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=1000, help="for each side of a score")
    parser.add_argument("--ends-only", action="store_true", help="take no score on the way")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--baselines", nargs="*", choices=_BASELINES, default=_BASELINES)
    parser.add_argument("--jobs", type=int, default=1, help="contenders at once, on a CPU")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    args, extra = parser.parse_known_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    entries = [(name, seed) for name in (*args.baselines, "defaults") for seed in args.seeds]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        started = {entry: pool.submit(_race, *entry, args, extra) for entry in entries}
    results = {entry: future.result() for entry, future in started.items()}

    ends = {name: [results[name, seed][-1] for seed in args.seeds] for name in args.baselines}
    best = {name: min(lines, key=lambda line: line["distance"]) for name, lines in ends.items()}
    rows = [
        [
            f"{name}, seed {seed}",
            f"{lines[-1]['steps']:,}",
            f"{lines[-1]['distance']:.0f}",
            f"{lines[-1]['recall']:.3f}",
        ]
        + [_reached(lines, target) if name == "defaults" else "" for target in best.values()]
        for (name, seed), lines in results.items()
    ]
    print(
        markdown(["run", "steps", Judge.name, "recall", *(f"to the best of {name}" for name in best)], rows)
    )


if __name__ == "__main__":
    command.run(main)
