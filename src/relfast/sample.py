"""Draw from a trained generator: a grid, single files, an animation, or each beside their nearest reals."""

import argparse
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.cli import command, outputs
from relfast.models.sampler import Inputs, Sampler
from relfast.runs import generator_file, origin, pictures
from relfast.runs.folder import RunFolder
from relfast.scores import nearest
from relfast.system import console, hardware
from relfast.system.errors import UserError
from relfast.system.progress import counted

_MOST_FILES, _MOST_TILES, _MOST_PIXELS = 1_000_000, 16_384, 2**27
_STILL, _MOVING = (".png", ".jpg", ".jpeg"), (".gif", ".webp")
_STOPS, _FRAMES_BETWEEN, _NEIGHBOURS = 4, 30, 5
_SIGNATURE = outputs.signature("sample")


def seeds(text: str) -> list[int]:
    """ "1,5,7-9" is 1, 5, 7, 8 and 9."""
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip()) for part in text.split(",")]
    bounds = [(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
    if (
        len(bounds) < len(spans)
        or any(a >= b for a, b in bounds)
        or sum(b - a for a, b in bounds) > _MOST_FILES
    ):
        raise ValueError(text)
    return [seed for bound in bounds for seed in range(*bound)]


def _inputs(sampler: Sampler, args: argparse.Namespace, count: int) -> Iterator[Inputs]:
    for seed, each in [(seed, 1) for seed in args.seeds] if args.seeds else [(args.seed, count)]:
        yield from sampler.inputs(each, seed, args.label, args.truncation)


def _joined(inputs: Iterator[Inputs]) -> Inputs:
    noise, labels = zip(*inputs, strict=True)
    return torch.cat(noise), None if labels[0] is None else torch.cat(labels)


def _drawn(sampler: Sampler, noise: Tensor, labels: Tensor | None) -> Tensor:
    batch = sampler.architecture.size.batch
    parts = (slice(start, start + batch) for start in range(0, len(noise), batch))
    return torch.cat(
        [sampler.draw(noise[part], None if labels is None else labels[part]).cpu() for part in parts]
    )


def _captions(sampler: Sampler, args: argparse.Namespace, labels: Tensor | None) -> list[str]:
    columns = [[f"seed {seed}" for seed in args.seeds]] if args.seeds else []
    if labels is not None:
        columns.append([pictures.class_caption(list(sampler.classes), label) for label in labels.tolist()])
    return [", ".join(words) for words in zip(*columns, strict=True)]


def _grid(sampler: Sampler, args: argparse.Namespace, count: int, out: Path) -> None:
    noise, labels = _joined(_inputs(sampler, args, count))
    sheet = pictures.grid(_drawn(sampler, noise, labels), captions=_captions(sampler, args, labels))
    pictures.save(out, sheet, _SIGNATURE)


def _files(sampler: Sampler, args: argparse.Namespace, count: int, out: Path) -> None:
    names = [f"seed{seed}.png" for seed in args.seeds or ()] or [
        f"seed{args.seed}-{i:06}.png" for i in range(count)
    ]
    if not args.overwrite and (taken := next((name for name in names if os.path.lexists(out / name)), None)):
        raise UserError(f"{out / taken} exists. Choose another --out or --seed, or add --overwrite")
    images = (image for inputs in _inputs(sampler, args, count) for image in sampler.draw(*inputs))
    for name, image in counted(zip(names, images, strict=True), count, "Drawing"):
        out.mkdir(exist_ok=True)
        pictures.single(image).save(out / name, compress_level=1)


def _animation(sampler: Sampler, args: argparse.Namespace, count: int, out: Path) -> None:
    """Each tile goes round through several samples. Chosen seeds are the stops of a single tile."""
    noise, labels = _joined(_inputs(sampler, args, count * _STOPS))
    tiles = 1 if args.seeds else count
    stops, classes = noise.unflatten(0, (-1, tiles)), None
    if labels is not None:
        # A tile keeps its class, but a chosen seed is drawn in the class that it has everywhere else.
        labels = labels if args.seeds else labels[:tiles].repeat(_STOPS)
        classes = F.one_hot(labels, len(sampler.classes)).unflatten(0, (-1, tiles)).float()
    frames = []
    for start in range(len(stops)):
        end = (start + 1) % len(stops)
        for angle in (frame * math.pi / 2 / _FRAMES_BETWEEN for frame in range(_FRAMES_BETWEEN)):
            # On an arc: halfway along a straight line, the noise would be too small to be typical.
            between = stops[start] * math.cos(angle) + stops[end] * math.sin(angle)
            blend = None if classes is None else classes[start].lerp(classes[end], math.sin(angle) ** 2)
            frames.append(pictures.grid(_drawn(sampler, between, blend)))
    pictures.save_animation(out, frames, _SIGNATURE)


def _beside_nearest(sampler: Sampler, args: argparse.Namespace, count: int, out: Path) -> None:
    samples = _drawn(sampler, *_joined(_inputs(sampler, args, count)))
    folder, record = RunFolder.existing(args.run)
    images = origin.training_images(folder, record, args.data)
    distances, positions = nearest.neighbours(
        samples, images.batches(), _NEIGHBOURS, record.config.flip == "on"
    )
    reals = (
        torch.from_numpy(images.take(positions.flatten().numpy()))
        .permute(0, 3, 1, 2)
        .unflatten(0, positions.shape)
    )
    captions = [
        text for row in distances.tolist() for text in ("generated", *(f"real, {d:.0f} away" for d in row))
    ]
    title = (
        "Each generated image (left) beside its nearest training images.\n"
        "Distances are in grey levels. Near 0, the generator has copied the image."
    )
    tiles = torch.cat([samples[:, None], reals], 1)
    pictures.save(out, pictures.grid(tiles.flatten(0, 1), tiles.shape[1], captions, title), _SIGNATURE)


def _parser() -> command.Parser:
    parser = command.Parser("relfast.sample", __doc__)
    parser.add_argument("run", type=command.path, help="a run's folder, or one of its generator files")
    parser.add_argument(
        "--count", type=int, help="how many pictures; default: 64, or 8 or 9 in the two modes below"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: 0, as in the run's own grids")
    parser.add_argument(
        "--seeds", type=seeds, help="such as 1,5,7-9: the first picture of each, in place of --count"
    )
    parser.add_argument("--truncation", type=float, default=1.0, help="below 1: more typical, less varied")
    parser.add_argument("--class", dest="label", metavar="CLASS", help="a class's name or number")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--interpolate", action="store_true", help="an animation, as .gif or .webp")
    mode.add_argument("--nearest", action="store_true", help="each beside its nearest training images")
    parser.add_argument("--out", help="a picture's file, or a folder for single files; default: in the run")
    outputs.add_overwrite(parser)
    parser.add_argument("--data", help="for --nearest: where the run's images are, if they have moved")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    return parser


def _names_folder(out: str) -> bool:
    """`fakes_0.7` is a folder, and `grid.bmp` is a file of a kind that is not written."""
    path = command.path(out)
    is_file = path.is_file() or re.fullmatch(r"\.[a-z][a-z0-9]{1,3}", path.suffix.lower())
    return out.endswith(("/", os.sep)) or path.is_dir() or not is_file


@console.forgiving()
def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.seeds and args.count is not None:
        raise UserError("--seeds gives one picture for each seed, so it takes no --count")
    sampler = generator_file.load_generator(args.run, str(hardware.choose_device(args.device, or_cpu=True)))
    name, draw, usual, tiles_each, suffixes = "grid", _grid, 64, 1, _STILL
    if args.interpolate:
        tiles_each = _FRAMES_BETWEEN * (1 if args.seeds else _STOPS)
        name, draw, usual, suffixes = "interpolation", _animation, 9, _MOVING  # type: ignore[assignment]
    elif args.nearest:
        name, draw, usual, tiles_each = "nearest", _beside_nearest, 8, 1 + _NEIGHBOURS
    size = sampler.architecture.size
    most = max(1, min(_MOST_TILES, _MOST_PIXELS // (size.width * size.height)) // tiles_each)
    count = len(args.seeds) if args.seeds else min(usual, most) if args.count is None else args.count

    folder = args.run if args.run.is_dir() else args.run.parent
    out = command.path(args.out) if args.out else outputs.unused(folder / f"{name}{suffixes[0]}")
    if draw is _grid and args.out and _names_folder(args.out):
        draw, most = _files, _MOST_FILES
    else:
        outputs.check(out, suffixes, "sample", args.overwrite)
        columns = tiles_each if args.nearest else 0
        most = min(most, pictures.most_tiles(out.suffix, size, columns) // max(columns, 1))
    if not 1 <= count <= most:
        what = "the number of --seeds" if args.seeds else "--count"
        raise UserError(f"{what} must be from 1 to {most:,} for {out.name} at {size}, not {count}")
    out.parent.mkdir(parents=True, exist_ok=True)
    draw(sampler, args, count, out)
    print(f"Pictures: {out}")


if __name__ == "__main__":
    command.run(main)
