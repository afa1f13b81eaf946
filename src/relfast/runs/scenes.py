"""The frames of the films: a generator that moves through some noises, and a run's grids over time."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from relfast.data import image_file
from relfast.data.rules import Rules
from relfast.data.source import UnreadableError
from relfast.models import noise_paths
from relfast.models.sampler import Sampler
from relfast.runs import pictures
from relfast.system.errors import UserError
from relfast.system.size import Size

LAST_GRID_TURNS = 3  # The result stays in view for as long as this many grids take.


def interpolation(
    sampler: Sampler, stops: Tensor, labels: Tensor | None, frames: int, scale: float | None
) -> Iterator[Image.Image]:
    """A loop. `stops` is stops×tiles×noise, and `labels` is stops×tiles."""
    for frame in range(frames):
        start, rest = divmod(frame * len(stops), frames)
        end, share, classes = (start + 1) % len(stops), rest / frames, None
        if labels is not None:
            first, second = F.one_hot(labels[[start, end]], len(sampler.classes)).float()
            classes = first.lerp(second, math.sin(share * math.pi / 2) ** 2)
        images = sampler.draw(noise_paths.between(stops[start], stops[end], share), classes)
        yield pictures.tile(images[0], scale) if len(images) == 1 else pictures.grid(images, scale=scale)


def _grid(path: Path) -> Image.Image:
    try:
        with image_file.opened(path.read_bytes(), Rules()) as image:
            return image.convert("RGB")
    except UnreadableError as error:
        raise UserError(f"{path} cannot be read: {error}. Delete it, and the film does without") from None


def timelapse_size(grids: Mapping[int, Path]) -> Size:
    return Size(*_grid(grids[max(grids)]).size)


def timelapse(grids: Mapping[int, Path], frames: int, size: Size) -> Iterator[Image.Image]:
    """Each grid fades into the next, below the number of its step."""
    steps = list(grids)

    @functools.lru_cache(2)
    def grid(place: int) -> Image.Image:
        return _grid(grids[steps[place]]).resize(size, Image.Resampling.LANCZOS)

    last = len(steps) - 1
    for frame in range(frames):
        # The last frame is always the last grid, however few frames there are.
        position = min(last, frame * (last + LAST_GRID_TURNS) / (frames - 1)) if frames > 1 else last
        blend = Image.blend(grid(math.floor(position)), grid(math.ceil(position)), position % 1)
        yield pictures.headed(blend, f"step {steps[round(position)]:,}")
