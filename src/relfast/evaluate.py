"""Score a run against its training images, or one set of images against another."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from relfast import load_generator, scores
from relfast.cli import command
from relfast.data.images import Images
from relfast.data.opening import open_source
from relfast.data.prepare import prepare, shortened
from relfast.data.source import Source
from relfast.runs import generator_file, origin
from relfast.runs.folder import RunFolder
from relfast.runs.log import Line
from relfast.scores import fidelity, statistics
from relfast.scores.comparison import Comparison, Fakes, Reals
from relfast.scores.metric import Generated
from relfast.system import console, hardware
from relfast.system.errors import UserError
from relfast.system.size import LARGEST, SMALLEST, Size

_NAMES = ("auto", "fid", *fidelity.NAMES, "swd")
_HIGHER_IS_BETTER = ("is", "precision", "recall")
_MOST_SAMPLES = 1_000_000


def _is_run(path: Path) -> bool:
    return (
        path.suffix == ".safetensors"
        or (path / generator_file.LATEST).exists()
        or all((path / name).exists() for name in ("config.json", "metrics.jsonl"))
    )


def _images(source: Source, size: Size, channels: int) -> Images:
    images, report = prepare(source, size, channels)
    for line in shortened(report):
        command.note(f"{source.name}: {line}")
    return images


def _own_size(source: Source) -> Size:
    shrink = min(1, LARGEST / max(source.size))
    return Size(*(max(SMALLEST, round(side * shrink)) for side in source.size))


def _sets(args: argparse.Namespace, device: torch.device) -> tuple[Reals, Fakes]:
    """The reals are brought to the fakes' size, as they were for training."""
    fake_path, real_path = Path(args.second or args.first).expanduser(), Path(args.first).expanduser()
    if args.second and args.data:
        raise UserError("--data is for a run alone. With two sets, the first is the real one")
    if args.second and _is_run(real_path):
        raise UserError(f"{real_path} is a run. The real images come first, and the run second")
    source = open_source(args.first) if args.second and not statistics.is_statistics(real_path) else None
    fakes: Fakes
    if not args.second or _is_run(fake_path):
        fakes = Generated(load_generator(fake_path, str(device)), args.seed)
        size, channels = fakes.sampler.architecture.size, fakes.sampler.architecture.channels
        if args.size not in (None, size):
            raise UserError(f"--size is for two sets of images. This generator draws {size}")
    elif statistics.is_statistics(fake_path):
        fakes = statistics.read(fake_path)
        if not source:
            return statistics.read(real_path), fakes
        size, channels = args.size or _own_size(source), source.channels
    else:
        drawn = open_source(args.second)
        size, channels = args.size or _own_size(drawn), max(drawn.channels, source.channels if source else 1)
        fakes = _images(drawn, size, channels)
    if not args.second:
        return origin.training_images(*RunFolder.existing(fake_path), args.data), fakes
    return _images(source, size, channels) if source else statistics.read(real_path), fakes


def _show(results: Sequence[Line]) -> None:
    table = Table("metric", "score", "better is", "generated", "real", "size", box=None, pad_edge=False)
    for line in results:
        score = f"{line['score']:.5g}" + (f" +- {line['deviation']:.2g}" if "deviation" in line else "")
        counts = ("from a file" if line[side] is None else f"{line[side]:,}" for side in ("samples", "reals"))
        better = "higher" if line["metric"] in _HIGHER_IS_BETTER else "lower"
        table.add_row(*map(Text, [line["metric"], score, better, *counts, line["size"] or ""]))
    Console(width=200).print(table)
    if any(
        line["metric"] == "fid" and (line["samples"] or scores.FULL_SAMPLES) < scores.FULL_SAMPLES
        for line in results
    ):
        print(f"Published FIDs use {scores.FULL_SAMPLES:,} generated images. Fewer give a higher score.")


@console.forgiving()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("relfast.evaluate", __doc__)
    parser.add_argument("first", metavar="RUN|REAL", help="a run; or real images, or their .npz statistics")
    parser.add_argument(
        "second", metavar="FAKE", nargs="?", help="generated images, their statistics, or a run"
    )
    parser.add_argument(
        "--metric",
        action="append",
        help=f"some of {','.join(_NAMES[1:])},fd:<timm model>; default: the run's own, or fid",
    )
    parser.add_argument("--metric-weights", help="the metric's weights as a file, in place of a download")
    parser.add_argument(
        "--samples", type=int, help="generated images to use; default: 50,000, or the whole set"
    )
    parser.add_argument("--seed", type=int, default=Generated._field_defaults["seed"])
    parser.add_argument(
        "--size", type=command.size, help="the size to compare two sets at; default: the second's"
    )
    parser.add_argument("--data", help="where the run's images are, if they have moved")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each metric")
    args = parser.parse_args(argv)
    if args.samples is not None and not 2 <= args.samples <= _MOST_SAMPLES:
        raise UserError(f"--samples must be from 2 to {_MOST_SAMPLES:,}, not {args.samples}")
    if args.size and not SMALLEST <= min(args.size) <= max(args.size) <= LARGEST:
        raise UserError(f"--size must be from {SMALLEST} to {LARGEST} a side, not {args.size}")

    names = [scores.normal_name(name, _NAMES) for text in args.metric or ["auto"] for name in text.split(",")]
    weights = args.metric_weights
    if not args.second:
        config = RunFolder.existing(Path(args.first).expanduser())[1].config
        if names == ["auto"] and config.metric != "none" and not (weights and config.metric == "swd"):
            names, weights = [config.metric], weights or config.metric_weights
    device = hardware.choose_device(args.device, or_cpu=True)
    hardware.prepare(device)
    comparison = Comparison(list(dict.fromkeys(names)), device, weights)
    results = comparison.results(*_sets(args, device), args.samples)
    if args.json:
        print(*map(json.dumps, results), sep="\n")
    else:
        _show(results)


if __name__ == "__main__":
    command.run(main)
