"""The flags of `relfast sample`, and which of them go together."""

import argparse
import re
from collections.abc import Sequence

from relfast.cli import command, outputs
from relfast.cli.chosen_inputs import MOST_PICTURES
from relfast.system.errors import UserError

_SMALLEST_SCALE, _LARGEST_SCALE = 0.1, 64


def seeds(text: str) -> list[int]:
    """ "1,5,7-9" is 1, 5, 7, 8 and 9."""
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip()) for part in text.split(",")]
    bounds = [(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
    if (
        len(bounds) < len(spans)
        or any(a >= b for a, b in bounds)
        or sum(b - a for a, b in bounds) > MOST_PICTURES
    ):
        raise ValueError(text)
    return [seed for bound in bounds for seed in range(*bound)]


def _parser(description: str | None) -> command.Parser:
    parser = command.Parser("relfast.sample", description, "RUN [--out FILE] [flags]")
    command.add_run(parser)
    which = parser.add_argument_group("Which pictures")
    which.add_argument(
        "--count", metavar="N", type=int, help="how many; default: 64, or 9 in a film, or 8 with --nearest"
    )
    which.add_argument(
        "--seed",
        metavar="N",
        type=int,
        default=0,
        help="for other pictures; default: 0, as in the run's grids",
    )
    which.add_argument(
        "--seeds", type=seeds, help="such as 1,5,7-9: the first picture of each; default: none"
    )
    which.add_argument(
        "--noise",
        metavar="FILE.npy",
        type=command.path,
        help="a picture for each row, as `relfast project` writes them; default: none",
    )
    command.add_truncation(which)
    which.add_argument(
        "--class",
        dest="label",
        metavar="CLASS",
        help="a class's name or number; default: all, as in the data",
    )

    what = parser.add_argument_group("What to make of them")
    what.add_argument(
        "--out",
        metavar="FILE",
        help="a .png or .jpg for a grid, a folder for single files, or an .mp4, .gif or .webp for a film; "
        "default: a new file in the run",
    )
    mode = what.add_mutually_exclusive_group()
    mode.add_argument(
        "--interpolate", action="store_true", help="a looping film in which each turns into the next"
    )
    mode.add_argument("--timelapse", action="store_true", help="a film of the run's own grids, as it learned")
    mode.add_argument("--nearest", action="store_true", help="each beside its nearest training images")
    what.add_argument(
        "--scale",
        metavar="X",
        type=float,
        help="enlarge each picture X times; default: 1, or more where it would be tiny",
    )
    outputs.add_overwrite(what)

    film = parser.add_argument_group("Films")
    film.add_argument(
        "--frames",
        metavar="N",
        type=int,
        help="in all; default: 1.5 s for each picture, or 0.4 s for each grid of a time-lapse",
    )
    film.add_argument("--fps", metavar="X", type=float, help="frames a second; default: 30 for .mp4, else 20")

    rest = parser.add_argument_group("The machine")
    rest.add_argument("--data", help="where the run's images are, for --nearest; default: where they were")
    command.add_device(rest)
    return parser


def parse(argv: Sequence[str] | None, description: str | None) -> argparse.Namespace:
    args = _parser(description).parse_args(argv)
    choices = {"--count": args.count, "--seeds": args.seeds, "--noise": args.noise}
    given = [flag for flag, value in choices.items() if value is not None]
    if len(given) > 1:
        raise UserError(f"{given[1]} says how many pictures there are, so it takes no {given[0]}")
    if args.timelapse and (given or args.seed or args.label is not None or args.truncation != 1):
        raise UserError("--timelapse shows the grids that the run drew, so its pictures cannot be chosen")
    if (args.frames, args.fps) != (None, None) and not (args.interpolate or args.timelapse):
        raise UserError("--frames and --fps are for a film. Add --interpolate or --timelapse")
    if args.frames is not None and args.frames < 1:
        raise UserError(f"--frames must be at least 1, not {args.frames}")
    if args.scale is not None and not _SMALLEST_SCALE <= args.scale <= _LARGEST_SCALE:
        raise UserError(f"--scale must be from {_SMALLEST_SCALE} to {_LARGEST_SCALE}, not {args.scale:g}")
    is_film = (args.out or "").lower().endswith((".mp4", ".gif", ".webp"))
    if is_film and not (args.interpolate or args.timelapse or args.nearest):
        raise UserError(f"--out {args.out} is a film. Add --interpolate or --timelapse")
    return args
