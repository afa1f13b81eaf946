"""Draw a grid of pictures from a trained generator."""

from collections.abc import Sequence
from pathlib import Path

from relfast import command, hardware, load_generator
from relfast.errors import UserError
from relfast.runs.pictures import save_grid

_MOST_IMAGES, _MOST_PIXELS = 16_384, 2**27
_SUFFIXES = (".png", ".jpg", ".jpeg")


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.Parser("relfast.sample", __doc__)
    parser.add_argument("run", type=Path, help="a run's folder, or one of its generator files")
    parser.add_argument("--count", type=int, default=64, help="how many pictures; default: 64")
    parser.add_argument("--seed", type=int, default=0, help="default: 0, as in the run's own grids")
    parser.add_argument(
        "--out", type=Path, help="a .png or .jpg file; default: grid-SEED-COUNT.png in the run"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    args = parser.parse_args(argv)
    out = (
        args.out
        or (args.run if args.run.is_dir() else args.run.parent) / f"grid-{args.seed}-{args.count}.png"
    )
    if out.suffix.lower() not in _SUFFIXES:
        raise UserError(f"--out {out} must end in {', '.join(_SUFFIXES)}")

    sampler = load_generator(args.run, str(hardware.choose_device(args.device)))
    size = sampler.architecture.size
    most = min(_MOST_IMAGES, _MOST_PIXELS // (size.width * size.height))
    if not 1 <= args.count <= most:
        raise UserError(f"--count must be from 1 to {most:,} for a grid at {size}, not {args.count}")
    images = sampler.sample(args.count, args.seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    save_grid(out, images)
    print(f"Pictures: {out}")


if __name__ == "__main__":
    command.run(main)
