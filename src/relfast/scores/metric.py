"""What every score that training can follow has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from relfast.data.images import Images
from relfast.models.sampler import Sampler
from relfast.world import ALONE, World


class ImageSet(Protocol):
    def batches(self, count: int, world: World = ALONE) -> Iterator[Tensor]:
        """This rank's share of `count` images, as uint8, N×C×H×W."""


class Generated(NamedTuple):
    sampler: Sampler
    seed: int = 1  # The grids have 0.

    def batches(self, count: int, world: World = ALONE) -> Iterator[Tensor]:
        for inputs in islice(self.sampler.inputs(count, self.seed), world.rank, None, world.size):
            yield self.sampler.draw(*inputs)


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
