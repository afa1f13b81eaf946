"""Which images each step shows. It follows from the seed and the step's number, whatever the loader."""

import functools

import numpy as np

from relfast.system.world import ALONE, World


class Order:
    """An endless sequence of epochs, each of which shows every image once."""

    def __init__(self, seed: int, images: int, batches: int, batch_size: int, world: World = ALONE) -> None:
        self._images, self._shape, self._mine = images, (batches, batch_size), world.part(batch_size)
        self.key = (seed, world.rank)  # For whatever else is random about this rank's images.
        self.per_step = batches * batch_size
        self.per_rank = self.per_step // world.size
        self._epoch = functools.lru_cache(2)(lambda n: np.random.default_rng([seed, n]).permutation(images))

    def rows(self, step: int, steps: int) -> np.ndarray:
        """For each of these steps, the indices in this rank's part of each of its batches."""
        start, stop, n = step * self.per_step, (step + steps) * self.per_step, self._images
        pieces = [
            self._epoch(e)[max(0, start - e * n) : stop - e * n]
            for e in range(start // n, (stop - 1) // n + 1)
        ]
        return np.concatenate(pieces).reshape(steps, *self._shape)[..., self._mine].reshape(steps, -1)
