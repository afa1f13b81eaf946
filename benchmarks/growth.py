"""Does memory, or the cost of logging and plotting, grow with the length of a run or the size of a set?"""

import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.report import markdown
from relfast.cli import command
from relfast.runs import log
from relfast.runs.curves import save_curves

_SMALL = ["--generator-width=2", "--critic-width=2", "--batch-size=8", "--metric=none", "--compile=off"]


def _memory_at(steps: list[int], out: Path, *flags: str) -> Iterator[str]:
    """The resident megabytes of a run as it passes these steps, with the seconds since it began."""
    arguments = [sys.executable, "-m", "relfast.train", *_SMALL, *flags, "--steps=999999", f"--out={out}"]
    start, metrics = time.perf_counter(), out / "metrics.jsonl"
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        for step in steps:
            while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= step):
                if process.poll() is not None:
                    sys.exit("the run has ended")
                time.sleep(0.05 if step == 1 else 0.5)
            resident = psutil.Process(process.pid).memory_info().rss
            yield f"{resident / 1e6:.0f} MB, {time.perf_counter() - start:.1f} s"
        process.kill()


def long_run(folder: Path) -> str:
    steps = [5000, 10_000, 15_000, 20_000]
    flags = ["--size=16", "--log-every=1", "--eval-every=1000", "--checkpoint-every=1000", "--metric=swd"]
    cells = list(_memory_at(steps, folder / "run", *flags, "--eval-samples=64"))
    lines, drawing = list(log.read(folder / "run/metrics.jsonl")), []
    for step in (1, *steps):
        summary, start = log.Summary(lines[:step]), time.perf_counter()
        save_curves(folder / "curves.png", {"run": summary})
        drawing.append(f"{time.perf_counter() - start:.2f} s")
    return markdown(
        ["a line a step", *(f"step {n:,}" for n in steps)], [["run", *cells], ["curves", *drawing[1:]]]
    )


def large_set(folder: Path) -> str:
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(
        file := io.BytesIO(), "JPEG"
    )
    rows = []
    for count in (10_000, 100_000):
        (photos := folder / str(count)).mkdir()
        for number in range(count):
            (photos / f"{number}.jpg").write_bytes(file.getvalue())
        for number, (loader, start) in enumerate(
            [("cache", "first"), ("cache", "second"), ("dali", "second")]
        ):
            flags = [f"--data={photos}", f"--loader={loader}", "--log-every=1"]
            cells = _memory_at([1, 1500], folder / f"run-{count}-{number}", *flags)
            rows.append([f"{count:,}", f"{loader}, {start} run", *cells])
    return markdown(["images", "loader", "step 1", "step 1,500"], rows)


def main() -> None:
    parser = command.Parser("benchmarks.growth", __doc__)
    parser.add_argument("what", choices=["run", "set"])
    what = parser.parse_args().what
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        print((long_run if what == "run" else large_set)(Path(folder)))


if __name__ == "__main__":
    command.run(main)
