"""The peak memory of short runs on a CPU, beside what `--dry-run` expects."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.report import markdown
from relfast.cli import command

_CASES = [
    "--size 32",
    "--preset fast --size 256",
    "--preset fast --size 1024",
    "--size 256 --loss rasgan",
    "--size 128 --arch resnet",
    "--preset paper-cat128",
]


def _row(flags: str, folder: Path) -> list[str]:
    np.save(folder / "images.npy", np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8))
    train = [sys.executable, "-m", "relfast.train", f"--data={folder}/images.npy", f"--out={folder}/run"]
    train += ["--steps=3", "--metric=none", "--device=cpu", *flags.split()]
    expected = json.loads(subprocess.run([*train, "--dry-run"], capture_output=True, check=True).stdout)
    _, status, usage = os.wait4(subprocess.Popen(train, stdout=subprocess.DEVNULL).pid, 0)
    peak = "failed" if status else f"{usage.ru_maxrss * 1024 / 1e9:.1f}"  # Linux counts in KiB.
    return [f"`{flags}`", str(expected["memory_gb"]), peak]


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("benchmarks.peaks", __doc__)
    parser.add_argument("--case", action="append", help="train's flags; default: a few sizes and presets")
    rows = []
    for flags in parser.parse_args(argv).case or _CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_row(flags, Path(folder)))
    print(markdown(["Flags", "Expected GB", "Peak GB"], rows))


if __name__ == "__main__":
    command.run(main)
