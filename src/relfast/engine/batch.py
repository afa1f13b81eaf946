"""One update's inputs, and what the engine asks of their source."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from relfast.losses.twice import map_tensors


class Batch(NamedTuple):
    """Each has a row for each image; `mix` has one for each sample, which may pack several."""

    images: Tensor
    noise: Tensor
    mix: Tensor  # Where the "gp" penalty is taken, between a real and a fake.
    labels: Tensor | None  # The reals', which the fakes share.
    uniforms: Tensor | None  # What decides each image's augmentation.

    def part(self, number: int, parts: int) -> "Batch":
        return map_tensors(lambda x: x.chunk(parts)[number], self)


class Batches(Protocol):
    """All but `seek` may be compiled and replayed, so they must not read from the device or ask the host."""

    size: int  # The samples in an update, over all ranks.
    images_per_step: int  # Real ones, likewise.

    def seek(self, step: int) -> None:
        """Get ready for this step. Its batches must follow from its number alone."""

    def draw(self) -> list[Batch]:
        """This rank's part of each update's batch."""

    def example(self, size: int) -> Batch:
        """A batch of this many samples with the right shapes, which leaves the source as it was."""

    def reals(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """The batch's images as the critic is to see them."""

    def fakes(self, batch: Batch, generated: Tensor) -> Tensor:
        """The same for the generator's images."""
