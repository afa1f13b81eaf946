"""A recipe's batches: images in their order, noise, and augmentation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from relfast.data import loaders
from relfast.data.images import Images
from relfast.data.order import Order
from relfast.engine.batch import Batch
from relfast.ops import augment, plain_augment
from relfast.recipes.config import Recipe
from relfast.system.feed import Feed
from relfast.system.world import World

# For a real image's augmentation, a fake's, and the real one's flip.
_UNIFORMS = 2 * plain_augment.UNIFORMS + 1


class ImageBatches:
    """`needs_reals` says for each update whether it looks at real images. Those that do not come last."""

    def __init__(
        self,
        recipe: Recipe,
        images: Images,
        needs_reals: Sequence[bool],
        loader: str,
        device: torch.device,
        world: World,
    ) -> None:
        self.size, self._recipe, self._world = recipe.batch_size, recipe, world
        self._real_batches, self._shape = sum(needs_reals), (*images.size[::-1], images.channels)
        updates, pictures = len(needs_reals), recipe.batch_size * recipe.pack
        order = Order(recipe.seed, images.count, self._real_batches, pictures, world)
        self.images_per_step = order.per_step
        self._images = loaders.create(loader, images, order, device)
        self._labels = None
        if recipe.classes:
            self._labels = Feed(lambda *span: images.labels[order.rows(*span)], device)

        self._random = torch.Generator(device)
        self._first_seed = int(np.random.default_rng(recipe.seed).integers(2**62))
        self._noise = torch.zeros(updates, pictures, recipe.noise, device=device)
        self._mix = torch.zeros(updates, recipe.batch_size, device=device)
        varied = recipe.augment != "none" or recipe.flip == "on"
        self._uniforms = torch.zeros(updates, pictures, _UNIFORMS, device=device) if varied else None

    def seek(self, step: int) -> None:
        # It is drawn here, as torch's versions differ in how a graph takes a generator.
        self._random.manual_seed(self._first_seed + step)
        self._noise.normal_(generator=self._random)
        for uniform in (self._mix, self._uniforms):
            if uniform is not None:
                uniform.uniform_(generator=self._random)
        self._images.seek(step)
        if self._labels:
            self._labels.seek(step)

    def draw(self) -> list[Batch]:
        def mine(whole: Tensor) -> Tensor:
            """Every rank holds the random numbers of the whole batch."""
            return whole[:, self._world.part(whole.shape[1])]

        images = self._images.next().unflatten(0, (self._real_batches, -1))
        labels = self._labels.next().view(self._real_batches, -1) if self._labels else None
        noise, mix = mine(self._noise), mine(self._mix)
        uniforms = None if self._uniforms is None else mine(self._uniforms)
        # An update that ignores the reals has drawn none, and is given the last ones for their labels.
        rows = [min(i, self._real_batches - 1) for i in range(len(noise))]
        return [
            Batch(
                images[row],
                noise[i],
                mix[i],
                None if labels is None else labels[row],
                None if uniforms is None else uniforms[i],
            )
            for i, row in enumerate(rows)
        ]

    def example(self, size: int) -> Batch:
        pictures, like = size * self._recipe.pack, self._noise
        images = like.new_zeros(pictures, *self._shape, dtype=torch.uint8).permute(0, 3, 1, 2)
        labels = like.new_zeros(size, dtype=torch.int64) if self._labels else None
        return Batch(images, like.new_zeros(pictures, like.shape[2]), like.new_zeros(size), labels, None)

    def _shown(self, x: Tensor, batch: Batch, dtype: torch.dtype, first: int, flips: bool) -> Tensor:
        if batch.uniforms is None:
            x = plain_augment.scaled(x, dtype)
        else:
            x = augment.augmented(
                x, batch.uniforms, plain_augment.kinds(self._recipe.augment), dtype, first, flips
            )
        if self._recipe.pack == 1:
            return x
        # Neighbours are joined along their channels, which stay last.
        return x.unflatten(0, (-1, self._recipe.pack)).permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)

    def reals(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        return self._shown(batch.images, batch, dtype, 0, self._recipe.flip == "on")

    def fakes(self, batch: Batch, generated: Tensor) -> Tensor:
        images = generated.contiguous(memory_format=torch.channels_last)
        return self._shown(images, batch, images.dtype, plain_augment.UNIFORMS, flips=False)
