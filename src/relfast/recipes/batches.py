"""A recipe's batches: images in their order, noise, and augmentation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from relfast.data import augment, loaders
from relfast.data.images import Images
from relfast.data.order import Order
from relfast.engine.batch import Batch
from relfast.recipes.config import Recipe
from relfast.system.feed import Feed
from relfast.system.world import World

_UNIFORMS = 2 * augment.UNIFORMS + 1  # For a real image's augmentation, a fake's, and the real one's flip.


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

    def _shown(self, x: Tensor, uniforms: Tensor | None) -> Tensor:
        if uniforms is not None:
            x = augment.augment(x, uniforms, augment.kinds(self._recipe.augment))
        if self._recipe.pack == 1:
            return x
        # Neighbours are joined along their channels, which stay last.
        return x.unflatten(0, (-1, self._recipe.pack)).permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)

    def reals(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        images, uniforms = batch.images, batch.uniforms
        if uniforms is not None and self._recipe.flip == "on":
            images = torch.where(uniforms[:, -1, None, None, None] < 0.5, images.flip(3), images)
        x = images.to(torch.promote_types(dtype, torch.float32)).div_(127.5).sub_(1).to(dtype)
        return self._shown(x, None if uniforms is None else uniforms[:, : augment.UNIFORMS])

    def fakes(self, batch: Batch, generated: Tensor) -> Tensor:
        uniforms = None if batch.uniforms is None else batch.uniforms[:, augment.UNIFORMS : -1]
        return self._shown(generated.contiguous(memory_format=torch.channels_last), uniforms)
