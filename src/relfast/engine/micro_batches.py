"""A batch in parts, with the loss of the whole: a first pass computes the parts' logits."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from relfast.engine.algorithm import Update, generator_update
from relfast.engine.batch import Batch
from relfast.engine.gan import Gan


def count(samples: int, most: int | None) -> int:
    """The fewest equal parts of at most `most` samples."""
    return next(
        parts for parts in range(math.ceil(samples / (most or samples)), samples + 1) if not samples % parts
    )


@contextlib.contextmanager
def _buffers_kept(gan: Gan) -> Iterator[None]:
    networks = (gan.generator, gan.critic)
    before = [{name: x.clone() for name, x in network.buffers().items()} for network in networks]
    yield
    for network, buffers in zip(networks, before, strict=True):
        for name, buffer in network.buffers().items():
            buffer.copy_(buffers[name])


def _logits(gan: Gan, update: Update, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
    """The networks are called in the update's own order, so that they draw the same random numbers."""
    fakes = gan.fakes(batch, gan.generate(batch))
    if update is generator_update:
        fake = gan.logits(fakes, batch.labels)
        return gan.logits(gan.reals(batch), batch.labels), fake
    return gan.logits(gan.reals(batch), batch.labels), gan.logits(fakes, batch.labels)


@torch.no_grad()
def logits(
    gan: Gan, update: Update, parts: Sequence[Batch], before_part: Callable[[int], None]
) -> tuple[list[Tensor], list[Tensor]]:
    """The real and the fake logits that this update will find in these parts, for each head."""
    found = []
    with _buffers_kept(gan):
        for number, part in enumerate(parts):
            before_part(number)
            found.append(_logits(gan, update, part))
    real, fake = ([torch.cat(head) for head in zip(*side, strict=True)] for side in zip(*found, strict=True))
    return real, fake
