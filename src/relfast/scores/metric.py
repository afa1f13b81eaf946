"""What every score that training can follow has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from relfast.data.images import Images
from relfast.models.sampler import Sampler
from relfast.system.world import ALONE, World


class ImageSet(Protocol):
    def batches(self, count: int, world: World = ALONE) -> Iterator[Tensor]:
        """This rank's share of `count` images, as uint8, N×C×H×W."""


class Generated(NamedTuple):
    sampler: Sampler
    seed: int = 1  # The grids have 0.

    def as_images(self, count: int) -> Images:
        """The first `count`, which are drawn when they are taken."""
        a = self.sampler.architecture
        noise, labels = next(self.sampler.inputs(count, self.seed, batch=count))

        def take(indices: np.ndarray, seed: Sequence[int] = ()) -> np.ndarray:
            drawn = self.sampler.draw(noise[indices], None if labels is None else labels[indices])
            return drawn.permute(0, 2, 3, 1).cpu().numpy()

        return Images(count, a.size, a.channels, "", take, ask=take)

    def batches(self, count: int, world: World = ALONE) -> Iterator[Tensor]:
        # The shares go by image, as ranks with unlike cards have unlike batches.
        share, batch = world.part(count), self.sampler.batch
        for number, (noise, labels) in enumerate(self.sampler.inputs(count, self.seed, batch=batch)):
            mine = slice(max(0, share.start - number * batch), max(0, share.stop - number * batch))
            if len(noise[mine]):
                yield self.sampler.draw(noise[mine], None if labels is None else labels[mine])


class Metric(ABC):
    """A distance between real and generated images. Lower is better."""

    name: str
    flops: float  # For one image.
    final_flops = 0.0  # For the distance itself.
    weights: str | None = None  # Their SHA-256, once they are loaded.

    def load(self, weights: str | None) -> None:  # noqa: B027
        """Get and check whatever weights this needs."""

    def reals_for(self, samples: int, images: int) -> int:
        """How many reals a quick score compares with."""
        return max(2, min(samples, images))

    @abstractmethod
    def reference(self, images: Images, count: int, world: World = ALONE) -> Any:
        """What `score` needs to know of the reals."""

    @abstractmethod
    def score(self, reference: Any, fakes: ImageSet, count: int, world: World = ALONE) -> float: ...
