"""Score a run against its training images, or one set of images against another."""

import argparse
import json
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from relfast import scores
from relfast.cli import command
from relfast.runs import evaluation, generator_file, origin
from relfast.runs.folder import RunFolder
from relfast.runs.log import Line
from relfast.scores.comparison import NAMES, Comparison, Fakes, Reals, kind_of, normal_name
from relfast.scores.metric import Generated
from relfast.system import console, hardware
from relfast.system.errors import UserError

_HIGHER_IS_BETTER = ("is", "precision", "recall")


def _sets(args: argparse.Namespace, device: torch.device) -> tuple[Reals, Fakes]:
    first = command.path(args.first)
    if not args.second:
        fakes = Generated(generator_file.load_generator(first, str(device)), args.seed)
        if args.size not in (None, size := fakes.sampler.architecture.size):
            raise UserError(f"--size is for two sets of images. This generator draws {size}")
        return origin.training_images(*RunFolder.existing(first), args.data), fakes
    if args.data:
        raise UserError("--data is for a run alone. With two sets, the first is the real one")
    if evaluation.is_run(first):
        raise UserError(f"{first} is a run. The real images come first, and the run second")
    protocol = {"size": args.size, "seed": args.seed, "samples": args.samples}
    return evaluation.sets(args.first, args.second, **protocol, device=device)


def _show(results: Sequence[Line]) -> None:
    table = Table("metric", "score", "better is", "generated", "real", "size", box=None, pad_edge=False)
    for line in results:
        score = f"{line['score']:.5g}" + (f" +- {line['deviation']:.2g}" if "deviation" in line else "")
        counts = ("from a file" if line[side] is None else f"{line[side]:,}" for side in ("samples", "reals"))
        better = "higher" if kind_of(line["metric"]) in _HIGHER_IS_BETTER else "lower"
        table.add_row(*map(Text, [line["metric"], score, better, *counts, line["size"] or ""]))
    Console(width=200).print(table)
    if any(
        line["metric"] == "fid" and (line["samples"] or scores.FULL_SAMPLES) < scores.FULL_SAMPLES
        for line in results
    ):
        print(f"Published FIDs use {scores.FULL_SAMPLES:,} generated images. Fewer give a higher score.")


@console.forgiving()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("relfast.evaluate", __doc__, "RUN [flags]\n       %(prog)s REAL FAKE [flags]")
    parser.add_argument("first", metavar="RUN|REAL", help="a run; or real images, or their .npz statistics")
    parser.add_argument(
        "second", metavar="FAKE", nargs="?", help="generated images, their statistics, or a run"
    )
    parser.add_argument(
        "--metric",
        action="append",
        help=f"some of {','.join(NAMES[1:])}, or fd:, kid:, precision: or recall: and a timm model; "
        "default: the run's own, or fid",
    )
    parser.add_argument("--metric-weights", help="the metric's weights as a file; default: a download")
    parser.add_argument(
        "--samples", type=int, help="generated images to use; default: 50,000, or the whole set"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=Generated._field_defaults["seed"],
        help="for the generated images; default: %(default)s",
    )
    parser.add_argument(
        "--size", action=command.StoreSize, help="the size to compare two sets at; default: the second's"
    )
    parser.add_argument(
        "--data", help="where the run's images are, if they have moved; default: where they were"
    )
    command.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each metric")
    args = parser.parse_args(argv)
    evaluation.check_protocol(args.samples, args.size)

    names = [normal_name(name) for text in args.metric or ["auto"] for name in text.split(",")]
    weights = args.metric_weights
    if not args.second:
        config = RunFolder.existing(command.path(args.first))[1].config
        if names == ["auto"] and config.metric != "none" and not (weights and config.metric == "swd"):
            names, weights = [config.metric], weights or config.metric_weights
    device = hardware.choose_device(args.device, or_cpu=True)
    with hardware.prepared(device):
        comparison = Comparison(list(dict.fromkeys(names)), device, weights)
        reals, fakes = _sets(args, device)
        results = comparison.results(reals, fakes, args.samples)
    backbone = fakes.sampler.architecture.backbone if isinstance(fakes, Generated) else "none"
    if warning := scores.flattery(backbone, [line["metric"] for line in results]):
        command.note(warning)
    if args.json:
        print(*map(json.dumps, results), sep="\n")
    else:
        _show(results)


if __name__ == "__main__":
    command.run(main)
