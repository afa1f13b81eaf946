"""Checks relfast on a GPU and takes every GPU figure, in parts that are each meant to stay under ten minutes.

Each part writes OUT/PART.md, and OUT/report.md joins those that are there. --rehearse runs the same code on a
CPU at tiny sizes, and its figures mean nothing.
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch.utils.benchmark import Timer

import relfast
from benchmarks.baseline import MOST_SEEDS, STALLED
from benchmarks.report import markdown
from relfast import train
from relfast.cli import command
from relfast.plot import first_to_reach
from relfast.runs import log, plan
from relfast.runs.folder import RunFolder
from relfast.stock.trainer import Stock
from relfast.system import hardware
from relfast.system.errors import UserError

_KERNEL_TESTS = [f"tests/test_{name}.py" for name in ("losses", "norm_penalty", "augment", "matrices")]
_KERNEL_TESTS += ["-k", "the_reference"]
# The first has parts of its own. The others have no test for a GPU, and need extras.
_LEFT_OUT = ("accelerate", "films", "heic")
_TINY = ["--generator-width=2", "--critic-width=2", "--eval-samples=16", "--steps=4", "--compile=off"]


class Parts:
    """Each public method is a part, and yields its report."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._device = args, hardware.choose_device("cpu" if args.rehearse else "cuda")
        self._tiny = _TINY * args.rehearse
        self._metric = [
            f"--metric={args.metric}",
            *[f"--metric-weights={args.metric_weights}"] * bool(args.metric_weights),
        ]
        self.failed = False

    def _shell(self, *arguments: str, last: int = 25) -> str:
        result = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.failed |= bool(result.returncode)
        tail = "\n".join(result.stdout.splitlines()[-last:])
        return f"`{' '.join(arguments[1:])}`: exit status {result.returncode}\n\n```\n{tail}\n```"

    def _pytest(self, *arguments: str, under: Sequence[str] = ()) -> str:
        chosen = ["--collect-only"] * self._args.rehearse
        return self._shell(*under, sys.executable, "-m", "pytest", "-q", "-m", "cuda", *chosen, *arguments)

    def _benchmarks(self, *cases: str) -> str:
        # A rehearsal checks that every case exists.
        options = ["--benchmark-only", "--full", "-q", *["--collect-only"] * self._args.rehearse]
        return self._shell(sys.executable, "-m", "pytest", *options, *cases, last=70)

    def _data(self, name: str) -> str:
        if not (path := getattr(self._args, name)):
            raise UserError(f"this part needs --{name}")
        return f"--data={path}"

    def _trained(self, name: str, *flags: str) -> list[log.Line]:
        """The run's scored lines. One that has finished is not trained again."""
        folder = RunFolder(self._args.out / name)
        with contextlib.redirect_stdout(io.StringIO()):
            train.main(
                [*flags, *self._tiny, f"--out={folder.path}", f"--device={self._device}", "--full-score=off"]
            )
        return [line for line in log.read(folder.metrics) if "score" in line]

    def summary(self) -> Iterator[str]:
        """The most telling figures. It also builds, which every other part needs."""
        dry = ["--dry-run"] * self._args.rehearse
        options = [*dry, "--no-build-isolation", "--no-deps", "--ignore-requires-python", "-e", "."]
        pip = ["env", "RELFAST_REQUIRE_KERNELS=1", "CUDAARCHS=native", sys.executable, "-m", "pip"]
        yield self._shell(*pip, "install", *options, last=3)
        yield self._shell(sys.executable, "-m", "relfast.info", "--check", last=50)
        shutil.rmtree(out := self._args.out / "bare", ignore_errors=True)
        start = time.perf_counter()
        yield self._shell(sys.executable, "-m", "relfast.train", f"--out={out}", *self._tiny)
        yield f"The bare command took {time.perf_counter() - start:.1f} s. The target is 30 s."
        yield from self._cats("cats-minute", "--max-seconds=60")

    def _cats(self, name: str, *flags: str) -> Iterator[str]:
        # Without the preset's name, a machine that lacks the backbone would train another recipe.
        lines = self._trained(
            name, self._data("cats"), "--preset=photos", "--size=256", *self._metric, *flags
        )
        memory, last = 0 if self._args.rehearse else torch.cuda.max_memory_reserved(), lines[-1]
        yield f"Cats at 256 px, {last['step']:,} steps in {last['train_seconds']:.0f} s: {name}/latest.png."
        share = 1 - last["train_seconds"] / last["wall_seconds"]
        yield f"That took {memory / 1e9:.1f} GB (target: 8), and {share:.0%} of its time was not training."

    def default_steps(self) -> Iterator[str]:
        yield "Target: 2x tuned."
        yield self._benchmarks("benchmarks/test_defaults.py", "-k", "32-auto or 256-auto")

    def race(self) -> Iterator[str]:
        yield "Target: the defaults reach the baseline's score 4x sooner."
        baseline, own, size = (2, 1, 128) if self._args.rehearse else (300, 75, 256)
        flags = [
            f"--seconds={baseline}",
            f"--own-seconds={own}",
            f"--size={size}",
            f"--device={self._device}",
        ]
        flags += ["--seeds=1", "--baselines=stock", f"--out={self._args.out / 'race'}"]
        flags += ["--ends-only", "--samples=16"] * self._args.rehearse
        cats = self._data("cats").removeprefix("--data=")
        yield self._shell(sys.executable, "-m", "benchmarks.race", cats, *flags, last=14)

    def critic_loss(self) -> Iterator[str]:
        yield "Target: 1.5x autograd, eager and in a graph."
        yield self._benchmarks("benchmarks/test_critic_loss.py", "-k", "r1r2 and large and bf16")

    def tests(self) -> Iterator[str]:
        yield self._pytest("tests", *(f"--ignore=tests/test_{name}.py" for name in _LEFT_OUT))

    def replay(self) -> Iterator[str]:
        yield self._pytest("tests/test_accelerate.py", "-k", "not compiled")

    def compiled_replay(self) -> Iterator[str]:
        yield self._pytest("tests/test_accelerate.py", "-k", "compiled")

    def sanitizer(self) -> Iterator[str]:
        for tool in ("memcheck", "racecheck"):
            # torch's allocator hands out parts of large blocks, inside which an overrun would not be seen.
            under = f"env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {tool}".split()
            under += ["--kernel-name", "kns=relfast", "--error-exitcode", "9"]
            yield self._pytest(*_KERNEL_TESTS, under=() if self._args.rehearse else under)

    def defaults(self) -> Iterator[str]:
        yield "Target: under 20 % is not training."
        yield from self._cats("cats")

    def _steps(self, *cases: str) -> str:
        return self._benchmarks(*(f"benchmarks/test_step.py::test_compiled[{case}-bf16]" for case in cases))

    def steps(self) -> Iterator[str]:
        yield "Targets: 15x stock for the first; 2x tuned for all."
        yield self._steps("cifar10-rasgan-gp-32", "cifar10-rasgan-r1-32", "cifar10-rasgan-r1r2-32")

    def more_steps(self) -> Iterator[str]:
        yield "Target: 2x tuned."
        yield self._steps("cifar10-one-pass-rasgan-gp-32", "cat64-spectral-rasgan-gp-32")

    def other_steps(self) -> Iterator[str]:
        yield "Targets: 1.5x tuned; no slower than tuned; 35 % of the matrix rate."
        large = 128 if self._args.rehearse else 512
        yield self._steps("cat64-rasgan-gp-32", "cat64-rasgan-32", f"fast-rasgan-gp-{large}")

    def ops(self) -> Iterator[str]:
        yield "Targets: 2x eager; 5x eager in a graph; 1.5x compiled."
        yield self._benchmarks("benchmarks/test_ops.py", "-k", "(rasgan and not 50000000) or norm_penalty")
        g = torch.randn(
            2 if self._args.rehearse else 256, 3, 256, 256, device=self._device, requires_grad=True
        )
        ours = _seconds(lambda: torch.autograd.grad(relfast.gradient_norm_penalty(g), g))
        # The penalty reads its input twice and writes once. A copy reads once and writes once.
        share = 1.5 * _seconds(g.detach().clone) / ours
        yield f"The norm penalty on {len(g)} images of 256 px: {share:.0%} of a copy's rate (target: 80 %)."

    def _baseline(self) -> tuple[float, float]:
        """Its last score, from its recipe in relfast's step, and the time that stock PyTorch would take."""
        recipe = [self._data("cifar10"), "--preset=paper-cifar10", "--loss=rsgan-gp", "--eval-every=100000"]
        for seed in range(1, MOST_SEEDS + 1):
            lines = self._trained(f"baseline-{seed}", *recipe, *self._metric, f"--seed={seed}")
            if self._args.rehearse or lines[-1]["score"] < STALLED * lines[0]["score"]:
                break
        else:
            raise UserError(f"the baseline has stalled on {MOST_SEEDS} seeds")
        run = plan.make({}, RunFolder(self._args.out / f"baseline-{seed}"))
        stock = Stock(run.config, run.images.all(), self._device)
        return lines[-1]["score"], lines[-1]["step"] * _seconds(stock)

    def baseline(self) -> Iterator[str]:
        score, seconds = self._baseline()
        yield f"The paper's recipe ends at {score:.2f} ({self._args.metric}), run through relfast's step."
        yield f"At its measured time a step, stock PyTorch would take {seconds:,.0f} s."

    def headline(self) -> Iterator[str]:
        score, seconds = self._baseline()
        flags, rows = [self._data("cifar10"), *self._metric, "--max-seconds=300"], []
        for name in ("cold", "warm"):
            out = self._args.out / name
            shutil.rmtree(out, ignore_errors=True)
            cache = f"TORCHINDUCTOR_CACHE_DIR={self._args.out.absolute() / 'compiled'}"
            if name == "cold":
                shutil.rmtree(self._args.out / "compiled", ignore_errors=True)
            early = [f"--target-score={score}", "--eval-every=2000", "--full-score=off", f"--out={out}"]
            yield self._shell(
                "env", cache, sys.executable, "-m", "relfast.train", *flags, *early, *self._tiny, last=6
            )
            line = first_to_reach(log.read(RunFolder(out).metrics), score)
            cells = line and [f"{line[k]:.1f} s" for k in ("train_seconds", "wall_seconds")]
            rows.append(
                [name, *cells, f"{seconds / line['train_seconds']:.0f}x"]
                if line and cells
                else [name, "not reached", "", ""]
            )
        yield markdown([f"to {score:.2f}", "training", "wall", "sooner (target: 50x)"], rows)

    def five_minutes(self) -> Iterator[str]:
        score, _ = self._baseline()
        last = self._trained("five-minutes", self._data("cifar10"), *self._metric, "--max-seconds=300")[-1][
            "score"
        ]
        yield f"After five minutes: {last:.2f}: {score / last:.2f}x lower (target: 2.5x)."


def _seconds(function: Callable[[], object]) -> float:
    """Timer waits for the GPU."""
    return (
        Timer("f()", globals={"f": function}, num_threads=torch.get_num_threads())
        .blocked_autorange(min_run_time=1)
        .median
    )


NAMES = [name for name in vars(Parts) if not name.startswith("_")]


def _write(out: Path, name: str, paragraphs: list[str]) -> None:
    (out / f"{name}.md").write_text("\n\n".join(paragraphs) + "\n", "utf-8")
    written = (path for each in NAMES if (path := out / f"{each}.md").exists())
    (out / "report.md").write_text("\n".join(path.read_text("utf-8") for path in written), "utf-8")


def main() -> int:
    parser = command.Parser("benchmarks.gpu", __doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--cifar10", help="as for --data")
    parser.add_argument("--cats", help="photos of at least 256 px")
    parser.add_argument("--metric", default="fd:inception_v3.tv_in1k")
    parser.add_argument("--metric-weights")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(NAMES):
        raise UserError(f"unknown part {unknown.pop()!r}. Choose from: {', '.join(NAMES)}")
    parts, device = Parts(args), hardware.choose_device("auto")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.parts or NAMES:
        start, paragraphs = time.perf_counter(), [f"## {name}"]
        try:
            for paragraph in getattr(parts, name)():
                paragraphs.append(paragraph)
                _write(args.out, name, paragraphs)  # In case time runs out.
        except Exception:  # The other parts should still run.
            parts.failed = True
            paragraphs.append(f"```\n{traceback.format_exc()}```")
        paragraphs.append(
            f"{hardware.describe(device)}, torch {torch.__version__}, {time.perf_counter() - start:.0f} s."
        )
        _write(args.out, name, paragraphs)
        print(*paragraphs, sep="\n\n", end="\n\n", flush=True)
    return int(parts.failed)


if __name__ == "__main__":
    command.run(main)
