"""Reruns a table of the paper, cell by cell, and prints the results beside the published ones.

Stop it at any time: the same command continues. Flags that it does not know go to relfast.train.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.published import TABLES, Cell
from benchmarks.report import markdown
from relfast import train
from relfast.cli import command
from relfast.runs import log
from relfast.runs.folder import RunFolder
from relfast.system.errors import DivergedError, UserError

_SCORES_A_RUN = 10  # Table 4 scores every 10,000 of 100,000 steps, and leaves out the first.


def _arguments(cell: Cell, args: argparse.Namespace, table_4: bool) -> list[str]:
    return [
        *cell.flags,
        f"--data={args.data[cell.data % len(args.data)]}",
        f"--out={args.out / cell.name}",
        f"--steps={args.steps}",
        f"--metric={args.metric}",
        f"--eval-samples={cell.samples}",
        "--full-score=off",
        f"--eval-every={args.steps // _SCORES_A_RUN if table_4 else args.steps}",
    ]


def _ours(folder: RunFolder, steps: int, table_4: bool) -> str:
    lines = list(log.read(folder.metrics)) if folder.metrics.exists() else []
    scores = {line["step"]: line["score"] for line in lines if "score" in line}
    wanted = range(2 * steps // _SCORES_A_RUN, steps + 1, steps // _SCORES_A_RUN) if table_4 else [steps]
    if any(step not in scores for step in wanted):
        return f"reached step {lines[-1]['step']:,}" if lines else "not run"
    found = [scores[step] for step in wanted]
    figures = [min(found), max(found), statistics.mean(found), statistics.stdev(found)] if table_4 else found
    return " / ".join(f"{figure:.2f}" for figure in figures)


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.Parser("benchmarks.paper", __doc__)
    parser.add_argument("table", type=int, choices=TABLES)
    parser.add_argument("--data", nargs="+", required=True, help="one set, or for Table 4 one for each size")
    parser.add_argument("--cells", nargs="+", default=["*"], help="patterns, such as 'cat64/*' or '*/rasgan'")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--metric", default="fid")
    parser.add_argument("--report", action="store_true", help="print what there is, and train nothing")
    args, extra = parser.parse_known_args(argv)
    table_4 = args.table == 4
    cells = [cell for cell in TABLES[args.table] if any(map(Path(cell.name).match, args.cells))]
    if not cells:
        raise UserError(f"no cell matches. They are: {', '.join(cell.name for cell in TABLES[args.table])}")
    if args.steps < 1 or args.steps % _SCORES_A_RUN or len(args.data) not in (1, 3 if table_4 else 1):
        raise UserError(
            "--steps must be a positive multiple of 10, and --data one set or, for Table 4, three"
        )

    status, diverged = 0, set()
    for cell in [] if args.report else cells:
        try:
            status = train.main([*_arguments(cell, args, table_4), *extra])
        except DivergedError as error:  # Several of the paper's set-ups are meant to be unstable.
            print(f"{cell.name}: {error}")
            diverged.add(cell.name)
        if status:
            break
    rows = [
        [
            cell.name,
            "diverged"
            if cell.name in diverged
            else _ours(RunFolder(args.out / cell.name), args.steps, table_4),
            cell.fid,
        ]
        for cell in cells
    ]
    columns = ": min / max / mean / SD" if table_4 else ""
    print(
        markdown(["cell", f"{args.metric}, {args.steps:,} steps{columns}", f"the paper's FID{columns}"], rows)
    )
    if args.metric != "fid":
        print(f"{args.metric} is not FID: compare the order of the cells, not the two columns' values.")
    return status


if __name__ == "__main__":
    command.run(main)
