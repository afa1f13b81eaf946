"""Trains `paper-cifar10` in stock eager PyTorch for a given time, and logs its scores as a run does.

Flags that it does not know are relfast.train's.
"""

import time
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.flags import planned
from benchmarks.stock import Stock
from relfast.cli import command
from relfast.runs.folder import RunFolder
from relfast.runs.log import Log
from relfast.scores.metric import Generated
from relfast.system import hardware

SAMPLES = "samples.npy"
STALLED = 0.8  # A run that stays above this share of its first score has not learned.
MOST_SEEDS = 3  # That are tried for a baseline that learns.
_SCORES = 8


def main() -> None:
    parser = command.Parser("benchmarks.baseline", __doc__)
    parser.add_argument("--max-seconds", type=float, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args, flags = parser.parse_known_args()
    folder, run = RunFolder(args.out), planned("--preset=paper-cifar10", *flags)
    config, device = run.config, torch.device(run.config.device)
    hardware.prepare(device)
    metric, samples = run.metric, config.eval_samples
    assert metric
    reals = metric.reference(run.images, metric.reals_for(samples, run.images.count))

    folder.path.mkdir(parents=True, exist_ok=True)
    stock, log = Stock(config, run.images.all(), device), Log(folder.metrics, 0)
    step, seconds = 0, 0.0
    for limit in np.linspace(1e-9, args.max_seconds, _SCORES + 1):
        while seconds < limit:
            start = time.perf_counter()
            stock()
            torch.get_device_module(device).synchronize()
            step, seconds = step + 1, seconds + time.perf_counter() - start
        fakes = Generated(stock.sampler())
        score = metric.score(reals, fakes, samples)
        wall = time.time() - psutil.Process().create_time()
        log.append(
            {
                "step": step,
                "train_seconds": seconds,
                "wall_seconds": wall,
                "metric": config.metric,
                "score": score,
                "score_samples": samples,
            }
        )
    np.save(folder.path / SAMPLES, torch.cat(list(fakes.batches(samples))).cpu().numpy())


if __name__ == "__main__":
    command.run(main)
