"""Does the fast step learn as stock PyTorch does? Trains both over several seeds, for equal steps.

Flags that it does not know go to relfast.train. Stock is always float32.
"""

import dataclasses
import statistics

import torch

from benchmarks.flags import planned
from benchmarks.report import markdown
from benchmarks.stock import Stock
from relfast.cli import command
from relfast.engine import accelerate
from relfast.models.sampler import Sampler
from relfast.runs.plan import Plan
from relfast.scores.metric import Generated
from relfast.system import hardware

_FLAGS = ["--preset=paper-cifar10", "--loss=rsgan-gp", "--metric=fd:resnet18.a1_in1k"]
_FLAGS += ["--generator-width=16", "--critic-width=16"]


def _relfast(run: Plan, steps: int) -> Sampler:
    step = run.step()
    take_step, sampler = accelerate.runner(step), Sampler(run.config).to(step.device)
    for number in range(steps):
        take_step(number)
    sampler.adopt(step.generator.result())
    return sampler


def _stock(run: Plan, steps: int) -> Sampler:
    stock = Stock(run.config, run.images.all(), torch.device(run.config.device))
    for _ in range(steps):
        stock()
    return stock.sampler()


TRAINERS = {"relfast": _relfast, "stock": _stock}


def main() -> None:
    parser = command.Parser("benchmarks.learning", __doc__)
    parser.add_argument("data", help="CIFAR-10, as for relfast.train")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    args, extra = parser.parse_known_args()
    run = planned(*_FLAGS, *extra, f"--data={args.data}")
    device, samples = torch.device(run.config.device), run.config.eval_samples
    hardware.prepare(device)
    metric = run.metric
    assert metric
    reals = metric.reference(run.images, metric.reals_for(samples, run.images.count))

    rows = []
    for name in args.trainers:
        found = []
        for seed in args.seeds:
            seeded = run._replace(config=dataclasses.replace(run.config, seed=seed))
            sampler = TRAINERS[name](seeded, args.steps)
            found.append(metric.score(reals, Generated(sampler), samples))
            print(f"{name}, seed {seed}: {found[-1]:.1f}", flush=True)
        rows.append([name, *(f"{score:.1f}" for score in [*found, statistics.median(found)])])
    print(markdown([run.config.metric, *(f"seed {seed}" for seed in args.seeds), "median"], rows))


if __name__ == "__main__":
    command.run(main)
