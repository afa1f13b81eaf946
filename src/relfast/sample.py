"""Draw with a trained generator: a grid, single files or a film."""

import argparse
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image

from relfast.cli import command, outputs, sample_flags
from relfast.cli.chosen_inputs import MOST_PICTURES, Chosen
from relfast.models.sampler import Sampler, joined
from relfast.runs import films, generator_file, origin, pictures, scenes
from relfast.runs.folder import RunFolder
from relfast.scores import nearest
from relfast.system import console, hardware
from relfast.system.errors import UserError
from relfast.system.progress import counted

_MOST_TILES, _MOST_PIXELS = 16_384, 2**27
_STILL = (".png", ".jpg", ".jpeg")
_STOPS, _NEIGHBOURS = 4, 5
_SECONDS_A_STOP, _SECONDS_A_GRID = 1.5, 0.4
_SMALLEST_MP4 = 512  # Pixels a side. H.264 keeps colour at half the size, which blurs a small film.
_SIGNATURE = outputs.signature("sample")


def _output(args: argparse.Namespace, name: str, suffixes: Sequence[str]) -> Path:
    out = command.path(args.out) if args.out else outputs.unused_in_run(args.run, name + suffixes[0])
    outputs.check(out, suffixes, "sample", args.overwrite)
    return out


def _most_tiles(sampler: Sampler, scale: float | None) -> int:
    films.check_size(tile := pictures.scaled(sampler.architecture.size, max(1, scale or 1)))
    return min(_MOST_TILES, _MOST_PIXELS // (tile.width * tile.height))


def _save_sheet(out: Path, sheet: Image.Image) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    pictures.save(out, sheet, _SIGNATURE)
    print(f"Pictures: {out}")


def _grid(sampler: Sampler, chosen: Chosen, args: argparse.Namespace) -> None:
    out, size = _output(args, "grid", _STILL), sampler.architecture.size
    most = min(_most_tiles(sampler, args.scale), pictures.most_tiles(out.suffix, size, scale=args.scale))
    noise, labels = joined(chosen.inputs(chosen.count(64, most, out)))
    columns = [chosen.names] if chosen.names else []
    if labels is not None:
        columns.append([pictures.class_caption(list(sampler.classes), label) for label in labels.tolist()])
    captions = [", ".join(words) for words in zip(*columns, strict=True)]
    _save_sheet(out, pictures.grid(sampler.draw(noise, labels), captions=captions, scale=args.scale))


def _files(sampler: Sampler, chosen: Chosen, args: argparse.Namespace) -> None:
    out = command.path(args.out)
    if args.scale:
        raise UserError("single files keep the generator's own size, so a folder as --out takes no --scale")
    count = chosen.count(64, MOST_PICTURES, out)
    names = [f"{stem}.png" for stem in chosen.file_stems(count)]
    if not args.overwrite and (taken := next((name for name in names if os.path.lexists(out / name)), None)):
        raise UserError(f"{out / taken} exists. Choose another --out or --seed, or add --overwrite")
    images = (image for inputs in chosen.inputs(count) for image in sampler.draw(*inputs))
    for name, image in counted(zip(names, images, strict=True), count, "Drawing"):
        out.mkdir(parents=True, exist_ok=True)
        pictures.single(image).save(out / name, compress_level=1)
    print(f"Pictures: {out}")


def _beside_nearest(sampler: Sampler, chosen: Chosen, args: argparse.Namespace) -> None:
    out, columns = _output(args, "nearest", _STILL), 1 + _NEIGHBOURS
    fitting = pictures.most_tiles(out.suffix, sampler.architecture.size, columns, args.scale)
    count = chosen.count(8, max(1, min(_most_tiles(sampler, args.scale), fitting) // columns), out)
    samples = sampler.draw(*joined(chosen.inputs(count))).cpu()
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
    _save_sheet(out, pictures.grid(tiles.flatten(0, 1), tiles.shape[1], captions, title, args.scale))


def _timing(args: argparse.Namespace, out: Path, seconds: float) -> tuple[int, float]:
    """The number of frames, and their rate. `seconds` is the film's length unless --frames is given."""
    rate = films.usual_rate(out) if args.fps is None else args.fps
    films.check_rate(out, rate)
    return args.frames or max(1, round(seconds * rate)), rate


def _save_film(out: Path, frames: Iterator[Image.Image], count: int, rate: float) -> None:
    size = films.save(out, frames, count, rate, _SIGNATURE)
    print(f"Film: {out} ({count:,} frames of {size}, {count / rate:,.1f} s)")


def _interpolation(sampler: Sampler, chosen: Chosen, args: argparse.Namespace) -> None:
    """Each tile goes round through several samples. Chosen seeds or noises are the stops of a single tile."""
    out, scale = _output(args, "interpolation", films.SUFFIXES), args.scale
    size, most = sampler.architecture.size, _most_tiles(sampler, scale)
    stops = chosen.count(0, _MOST_TILES, out) if chosen.names else _STOPS
    frames, rate = _timing(args, out, stops * _SECONDS_A_STOP)
    fitting = films.room(out, frames) / math.prod(pictures.scaled(size, scale or 1))
    tiles = 1 if chosen.names else chosen.count(max(1, int(min(9, fitting))), most, out)
    if scale is None and films.is_mp4(out):
        scale = math.ceil(_SMALLEST_MP4 / math.ceil(math.sqrt(tiles)) / max(size))

    noise, labels = joined(chosen.inputs(tiles * stops, truncated=False))
    if labels is not None and not chosen.names:
        labels = labels[:tiles].repeat(stops)  # A tile keeps its class.
    noise = sampler.truncate(noise, args.truncation, labels).unflatten(0, (stops, tiles))
    labels = None if labels is None else labels.view(stops, tiles)
    _save_film(out, scenes.interpolation(sampler, noise, labels, frames, scale), frames, rate)


def _timelapse(args: argparse.Namespace) -> None:
    folder = RunFolder.existing(args.run)[0]
    if not (grids := folder.grids()):
        raise UserError(f"{folder.samples} has no grids to make a film of. A run draws them as it trains")
    out = _output(args, "timelapse", films.SUFFIXES)
    frames, rate = _timing(args, out, (len(grids) - 1 + scenes.LAST_GRID_TURNS) * _SECONDS_A_GRID)
    whole = scenes.timelapse_size(grids)
    fitting = math.sqrt(films.room(out, frames) / math.prod(whole))
    films.check_size(size := pictures.scaled(whole, args.scale or min(1, fitting)))
    _save_film(out, scenes.timelapse(grids, frames, size), frames, rate)


def _names_folder(out: str) -> bool:
    """`fakes_0.7` is a folder, and `grid.bmp` is a file of a kind that is not written."""
    path = command.path(out)
    is_file = path.is_file() or re.fullmatch(r"\.[a-z][a-z0-9]{1,3}", path.suffix.lower())
    return out.endswith(("/", os.sep)) or path.is_dir() or not is_file


@console.forgiving()
def main(argv: Sequence[str] | None = None) -> None:
    args = sample_flags.parse(argv, __doc__)
    if args.timelapse:
        return _timelapse(args)
    sampler = generator_file.load_generator(args.run, str(hardware.choose_device(args.device, or_cpu=True)))
    if args.interpolate:
        draw = _interpolation
    elif args.nearest:
        draw = _beside_nearest
    else:
        draw = _files if args.out and _names_folder(args.out) else _grid
    draw(sampler, Chosen(sampler, args), args)


if __name__ == "__main__":
    command.run(main)
