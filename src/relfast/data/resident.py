"""The loader for a set that fits on the device."""

import numpy as np
import torch
from torch import Tensor

from relfast.feed import Feed


def order(seed: int, images: int, start: int, count: int) -> np.ndarray:
    """Part of an endless sequence of epochs, each of which shows every image once."""
    epochs = range(start // images, (start + count - 1) // images + 1)
    indices = np.concatenate([np.random.default_rng([seed, epoch]).permutation(images) for epoch in epochs])
    return indices[start % images :][:count]


class Resident:
    """Holds N×H×W×C uint8 images on the device, so that a step's batches are one gather."""

    def __init__(self, images: np.ndarray, per_step: int, seed: int, device: torch.device) -> None:
        def rows(start: int, count: int) -> np.ndarray:
            return order(seed, len(images), start * per_step, count * per_step).reshape(count, per_step)

        self._images = torch.from_numpy(images).to(device)
        self._indices = Feed(rows, device)

    def seek(self, step: int) -> None:
        self._indices.seek(step)

    def next(self) -> Tensor:
        """All of one step's images: uint8, N×C×H×W, channels-last."""
        return self._images.index_select(0, self._indices.next()).permute(0, 3, 1, 2)
