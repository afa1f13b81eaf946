"""Find the noise that makes a generator draw its nearest picture to each of your photos."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from relfast.cli import command, noise_file, outputs
from relfast.data.images import Images, as_colour
from relfast.data.opening import open_photos
from relfast.data.prepare import prepare
from relfast.models import projection
from relfast.models.sampler import Inputs, Sampler, joined
from relfast.runs import generator_file, pictures
from relfast.system import console, hardware
from relfast.system.errors import UserError
from relfast.system.progress import counted

_MOST_PHOTOS, _MOST_STEPS = 10_000, 100_000
_MOST_SHOWN, _MOST_SHOWN_PIXELS = 128, 2**25
_SIGNATURE = outputs.signature("project")


def _parser() -> command.Parser:
    parser = command.Parser("relfast.project", __doc__, "RUN PHOTO [PHOTO ...] [--out FILE.npy] [flags]")
    command.add_run(parser)
    parser.add_argument(
        "photos",
        metavar="PHOTO",
        nargs="+",
        type=command.path,
        help="an image, or a folder or archive of them",
    )
    parser.add_argument(
        "--out",
        metavar="FILE.npy",
        type=command.path,
        help="for `relfast sample --noise`; a sheet of the matches goes beside it; default: in the run",
    )
    parser.add_argument(
        "--steps",
        metavar="N",
        type=int,
        default=projection.STEPS,
        help="for each photo; default: %(default)s",
    )
    parser.add_argument(
        "--class", dest="label", metavar="CLASS", help="a class's name or number; default: the nearest one"
    )
    outputs.add_overwrite(parser)
    command.add_device(parser)
    return parser


def _read(paths: Sequence[Path], sampler: Sampler) -> list[Images]:
    """Cropped and resized as a run's images are."""
    sources = list(map(open_photos, paths))
    if (count := sum(source.count for source in sources)) > _MOST_PHOTOS:
        raise UserError(f"there are {count:,} photos, and the most is {_MOST_PHOTOS:,}. Give fewer at a time")
    sets = []
    for path, source in zip(paths, sources, strict=True):
        images, report = prepare(source, sampler.architecture.size, sampler.architecture.channels)
        for line in report if source.count > 1 else source.notes:
            command.note(f"{path}: {line}")
        sets.append(images)
    return sets


def _distances(photos: Tensor, matches: Tensor) -> list[float]:
    """The root mean square of the difference, in grey levels."""
    return (as_colour(photos).float() - as_colour(matches)).square().mean((1, 2, 3)).sqrt().tolist()


class _Findings:
    """A row for each photo that has been matched so far."""

    def __init__(self, sampler: Sampler, names: Sequence[str]) -> None:
        self._sampler, self._names, size = sampler, names, sampler.architecture.size
        self._most_shown = min(_MOST_SHOWN, _MOST_SHOWN_PIXELS // (size.width * size.height))
        self._inputs: list[Inputs] = []
        self._pairs: list[Tensor] = []
        self.distances: list[float] = []

    def add(self, photos: Tensor, inputs: Inputs) -> None:
        matches = self._sampler.draw(*inputs).cpu()
        self._inputs.append(inputs)
        self._pairs += list(torch.stack([photos, matches], 1)[: self._most_shown - len(self._pairs)])
        self.distances += _distances(photos, matches)

    def _sheet(self) -> Image.Image:
        shown, captions = min(len(self._pairs), len(self.distances)), []
        for row in range(shown):
            name = self._names[row].rpartition("/")[2]
            captions.append(name if pictures.can_show(name) else "photo")
            captions.append(f"row {row}, {self.distances[row]:.0f} away")
        title = "Each photo (left) beside its match.\nDistances are in grey levels."
        if shown < len(self._names):
            title += f" These are the first {shown} of {len(self._names):,}."
        columns = 2 * math.ceil(math.sqrt(shown / 2))
        return pictures.grid(torch.cat(self._pairs[:shown]), columns, captions, title)

    def save(self, out: Path, sheet: Path) -> None:
        noise, labels = joined(self._inputs)
        noise_file.save(out, (noise, labels), _SIGNATURE)
        pictures.save(sheet, self._sheet(), _SIGNATURE)
        classes = list(self._sampler.classes)
        for row, distance in enumerate(self.distances):
            in_class = "" if labels is None else f", in the class {classes[labels[row]]!r}"
            print(f"Row {row}: {self._names[row]!r} is {distance:.1f} grey levels from its match{in_class}")
        print(f"Noise:    {out}")
        print(f"Pictures: {sheet}")


def _search(projector: projection.Projector, sets: Sequence[Images], found: _Findings) -> Iterator[int]:
    """Yields the number of photos that each step was for."""
    for images in sets:
        for photos in images.batches(size=projector.batch):
            for inputs in projector.search(photos):  # noqa: B007 - The last is the result.
                yield len(photos)
            found.add(photos, inputs)


@console.forgiving()
def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if not 1 <= args.steps <= _MOST_STEPS:
        raise UserError(f"--steps must be from 1 to {_MOST_STEPS:,}, not {args.steps}")
    sampler = generator_file.load_generator(args.run, str(hardware.choose_device(args.device, or_cpu=True)))
    out = args.out or outputs.unused_in_run(args.run, "found.npy")
    outputs.check(out, [".npy"], "project", args.overwrite)
    outputs.check(sheet := out.with_name(f"{out.stem}-matches.png"), [".png"], "project", args.overwrite)
    sets = _read(args.photos, sampler)
    names = [images.name(row) for images in sets for row in range(images.count)]
    projector, found = projection.Projector(sampler, args.label, args.steps), _Findings(sampler, names)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        for _ in counted(_search(projector, sets, found), len(names) * args.steps, "Searching", length=int):
            pass
    finally:  # Many photos can take hours, so Ctrl-C keeps those that are done.
        if found.distances:
            found.save(out, sheet)


if __name__ == "__main__":
    command.run(main)
