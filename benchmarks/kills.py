"""Kills a run at random moments, some during a save, and checks that it ends as an unbroken one does."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from relfast.cli import command
from relfast.runs import log, tensor_file
from relfast.runs.folder import RunFolder
from relfast.system import atomic

_FLAGS = [
    "--device=cpu",
    "--size=16",
    "--batch-size=4",
    "--generator-width=16",
    "--critic-width=16",
    "--eval-samples=16",
]
_FLAGS += ["--augment=all", "--log-every=3", "--checkpoint-every=7", "--eval-every=25"]


def _start(folder: RunFolder, steps: int) -> subprocess.Popen[bytes]:
    arguments = [sys.executable, "-m", "relfast.train", *_FLAGS, f"--steps={steps}", f"--out={folder.path}"]
    return subprocess.Popen(arguments, stdout=subprocess.DEVNULL)


def _saved_step(folder: RunFolder) -> int:
    return max((int(path.stem) for path in folder.checkpoints.newest_first()), default=0)


def _partial_files(folder: RunFolder) -> list[str]:
    return [name for _, _, names in os.walk(folder.path) for name in names if name.endswith(atomic.PARTIAL)]


def _outcome(folder: RunFolder) -> tuple[list[dict[str, torch.Tensor]], list[log.Line], int]:
    save = folder.checkpoints.load()
    assert save
    lines = [{k: v for k, v in line.items() if "seconds" not in k} for line in log.read(folder.metrics)]
    tensors = [save.state, *(tensor_file.load_tensors(path)[0] for path in (folder.generator, folder.best))]
    return tensors, lines, folder.metrics.read_bytes().count(b"\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.Parser("benchmarks.kills", __doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args(argv)
    chance, killed, in_a_write = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as temporary:
        broken, whole = RunFolder(Path(temporary, "broken")), RunFolder(Path(temporary, "whole"))
        for number, step in enumerate(sorted(chance.sample(range(args.steps * 2 // 3), args.kills))):
            process, wanted = _start(broken, args.steps), max(step, _saved_step(broken) + 1)
            while process.poll() is None and _saved_step(broken) < wanted:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.05))
            while number % 2 and process.poll() is None and not _partial_files(broken):
                time.sleep(0.0002)
            process.kill()
            killed += process.wait() < 0
            in_a_write += bool(_partial_files(broken))
        failed = any(_start(folder, args.steps).wait() for folder in (broken, whole))
        (ours, *our_log), (theirs, *their_log) = _outcome(broken), _outcome(whole)
        pairs = zip(ours, theirs, strict=True)
        same = our_log == their_log and all(torch.equal(a[name], b[name]) for a, b in pairs for name in b)
    print(f"Killed {killed} times, {in_a_write} in a write. Weights and log {'match' if same else 'DIFFER'}.")
    return int(failed or not same or killed < args.kills)


if __name__ == "__main__":
    command.run(main)
