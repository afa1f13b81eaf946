"""Brings the two sides of a score to one size: sets of images, statistics, runs and generators."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

from relfast import scores
from relfast.data.images import Images
from relfast.data.opening import open_source
from relfast.data.prepare import prepare, shortened
from relfast.data.source import Source
from relfast.models.sampler import Sampler
from relfast.runs import generator_file
from relfast.scores import statistics
from relfast.scores.comparison import Fakes, Reals
from relfast.scores.metric import Generated
from relfast.scores.statistics import Gaussian
from relfast.system.errors import UserError
from relfast.system.size import LARGEST, SMALLEST, Size

_MOST_SAMPLES = 1_000_000


def check_protocol(samples: int | None, size: Size | None) -> None:
    if samples is not None and not 2 <= samples <= _MOST_SAMPLES:
        raise UserError(f"--samples must be from 2 to {_MOST_SAMPLES:,}, not {samples}")
    if size and not SMALLEST <= min(size) <= max(size) <= LARGEST:
        raise UserError(f"--size must be from {SMALLEST} to {LARGEST} a side, not {size}")


def is_run(path: Path) -> bool:
    return (
        path.suffix == ".safetensors"
        or (path / generator_file.LATEST).exists()
        or all((path / name).exists() for name in ("config.json", "metrics.jsonl"))
    )


def _opened(side: Any, device: torch.device) -> Sampler | Gaussian | Source:
    if isinstance(side, str | os.PathLike):
        path = Path(os.path.expanduser(side))
        if is_run(path):
            return generator_file.load_generator(path, str(device))
        if statistics.is_statistics(path):
            return statistics.read(path)
    return side if isinstance(side, Sampler) else open_source(side)


def _shape(sides: list[Any], size: Size | None) -> tuple[Size, int]:
    """A generator's, or else the last set's size with all the channels that either has."""
    if drawn := [(x.architecture.size, x.architecture.channels) for x in sides if isinstance(x, Sampler)]:
        if drawn[0] != drawn[-1]:
            both = " and ".join(f"{size} with {channels} channels" for size, channels in drawn)
            raise UserError(f"the two generators draw {both}")
        if size not in (None, drawn[0][0]):
            raise UserError(f"--size is for two sets of images. This generator draws {drawn[0][0]}")
        return drawn[0]
    sources = [side for side in sides if isinstance(side, Source)]
    shrink = min(1, LARGEST / max(sources[-1].size))
    own_size = Size(*(max(SMALLEST, round(side * shrink)) for side in sources[-1].size))
    return size or own_size, max(source.channels for source in sources)


def _images(source: Source, size: Size, channels: int) -> Images:
    images, report = prepare(source, size, channels)
    for line in shortened(report):
        print(f"{source.name}: {line}", file=sys.stderr)
    return images


def sets(
    real: Any, fake: Any, *, size: Size | None, seed: int, samples: int | None, device: torch.device
) -> tuple[Reals, Fakes]:
    """The reals are brought to the fakes' size, as they were for training."""
    reals, fakes = _opened(real, device), _opened(fake, device)
    if isinstance(reals, Gaussian) and isinstance(fakes, Gaussian):
        return reals, fakes
    shape = _shape([reals, fakes], size)
    ready: Fakes
    if isinstance(fakes, Source):
        ready = _images(fakes, *shape)
    else:
        ready = Generated(fakes, seed) if isinstance(fakes, Sampler) else fakes
    if isinstance(reals, Sampler):
        count = samples or (ready.count if isinstance(ready, Images) else scores.FULL_SAMPLES)
        return Generated(reals, seed).as_images(count), ready
    return _images(reals, *shape) if isinstance(reals, Source) else reals, ready
