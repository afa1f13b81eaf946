"""One update's inputs, and how they become what the critic sees."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from relfast.data import augment
from relfast.recipes.config import Recipe

CHANCES = 1 + 2 * augment.CHANCES  # For a real image's flip, its augmentation, and a fake's.


class Batch(NamedTuple):
    """Each has a row for each image; `mix` has one for each sample, which may pack several."""

    images: Tensor  # uint8, channels-last.
    noise: Tensor
    mix: Tensor
    labels: Tensor | None  # The reals', which the fakes share.
    chances: Tensor | None

    def part(self, number: int, parts: int) -> "Batch":
        return tree_map_only(Tensor, lambda x: x.chunk(parts)[number], self)


def _shown(recipe: Recipe, x: Tensor, chances: Tensor | None) -> Tensor:
    if chances is not None:
        x = augment.augment(x, chances, augment.kinds(recipe.augment))
    if recipe.pack == 1:
        return x
    # Neighbours are joined along their channels, which stay last.
    return x.unflatten(0, (-1, recipe.pack)).permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)


def reals(recipe: Recipe, batch: Batch, dtype: torch.dtype) -> Tensor:
    images, chances = batch.images, batch.chances
    if chances is not None and recipe.flip == "on":
        images = torch.where(chances[:, -1, None, None, None] < 0.5, images.flip(3), images)
    x = images.to(torch.promote_types(dtype, torch.float32)).div_(127.5).sub_(1).to(dtype)
    return _shown(recipe, x, None if chances is None else chances[:, : augment.CHANCES])


def fakes(recipe: Recipe, batch: Batch, generated: Tensor) -> Tensor:
    return _shown(
        recipe, generated, None if batch.chances is None else batch.chances[:, augment.CHANCES : -1]
    )
