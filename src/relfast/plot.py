"""Lay runs' curves over each other, and print each one's time to a score."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from relfast import scores
from relfast.cli import command, outputs
from relfast.runs import log
from relfast.runs.curves import save_curves
from relfast.runs.folder import RunFolder
from relfast.runs.log import Line, Summary, quick_score
from relfast.system import console
from relfast.system.errors import UserError

_SUFFIXES = (".png", ".svg", ".pdf")


def first_to_reach(lines: Iterable[Line], target: float) -> Line | None:
    return next(
        (line for line in lines if line.get("score") is not None and quick_score(line) <= target), None
    )


def _protocol(line: Line) -> str:
    return f"{line['metric']} on {line.get('quick_samples', line['score_samples']):,} samples"


def _check_comparable(runs: dict[str, Summary]) -> None:
    protocols = {name: _protocol(run.best) for name, run in runs.items() if run.best}
    if len(set(protocols.values())) > 1:
        each = "; ".join(f"{name} has {protocol}" for name, protocol in protocols.items())
        raise UserError(f"these runs' scores do not compare: {each}")
    folders = [name for name in protocols if (Path(name) / "config.json").exists()]
    records = [RunFolder(Path(name)).read() for name in folders]
    if len({(record.config.data, record.config.size) for record in records if record}) > 1:
        command.note("These runs name different data or sizes. Scores compare only on the same images.")
    for name, record in zip(folders, records, strict=True):
        if record and (warning := scores.flattery(record.config.backbone, [record.config.metric])):
            command.note(f"{name}: {warning}")


@console.forgiving()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("relfast.plot", __doc__)
    parser.add_argument("runs", nargs="+", type=command.path, help="runs' folders")
    parser.add_argument(
        "--score", type=float, help="the score to time; default: the best that all have reached"
    )
    parser.add_argument(
        "--out", type=command.path, help="a .png, .svg or .pdf; default: a new comparison.png"
    )
    outputs.add_overwrite(parser)
    args = parser.parse_args(argv)
    args.out = args.out or outputs.unused(Path("comparison.png"))
    outputs.check(args.out, _SUFFIXES, "plot", args.overwrite)
    logs = {str(path): RunFolder(path).metrics for path in args.runs}
    for name, path in logs.items():
        if not path.is_file():
            raise UserError(f"{name} is not a run's folder: it has no {path.name}")
    runs = {name: Summary(log.read(path)) for name, path in logs.items()}
    _check_comparable(runs)
    best = {name: run.best for name, run in runs.items() if run.best}
    target = args.score if args.score is not None else max(map(quick_score, best.values()), default=None)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    save_curves(args.out, runs, target, outputs.signature("plot"))

    if best and target is not None:
        print(f"Time to {target:.4g}, in {_protocol(next(iter(best.values())))}:")
    for name, path in logs.items():
        if name not in best or target is None:
            when = "has no scores"
        elif line := first_to_reach(log.read(path), target):
            when = "{train_seconds:,.1f} s of training, {wall_seconds:,.1f} s in all, step {step:,}".format(
                **line
            )
        else:
            when = "not reached"
        print(
            f"  {name:{max(map(len, logs))}}  {when}"
            + (f"; best {quick_score(best[name]):.4g}" if name in best else "")
        )
    print(f"Curves: {args.out}")


if __name__ == "__main__":
    command.run(main)
