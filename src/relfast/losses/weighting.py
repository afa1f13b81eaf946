"""How a loss's terms are averaged: perhaps under a mask, with a weight for each sample, or not at all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relfast.losses.arguments import Logits, flatten
from relfast.system.errors import UserError


class Weighting(NamedTuple):
    """For one scale. The mask has the logits' shape."""

    mask: Tensor | None = None
    sample_weights: Tensor | None = None
    per_sample: bool = False

    def hide(self, logits: Tensor) -> Tensor:
        """Zeros for the masked logits, which may be anything, even NaN."""
        return logits if self.mask is None else torch.where(self.mask, logits, 0)

    def centre(self, hidden: Tensor, dim: int | None) -> Tensor:
        """The mean of the logits that count."""
        if self.mask is None:
            return hidden.mean(dim)
        return hidden.sum(dim) / self.mask.sum(dim).clamp(min=1)

    def mean(self, terms: Tensor) -> Tensor:
        """The weighted mean, or a value for each sample whose plain mean is that."""
        if self.mask is not None:
            terms = self.hide(terms) / self.mask.sum().clamp(min=1) * self.mask.numel()
        if self.sample_weights is None and not self.per_sample:
            return terms.mean()
        values = terms.reshape(len(terms), -1).mean(1)
        if self.sample_weights is not None:
            values = values * self.sample_weights
        return values if self.per_sample else values.mean()

    def first(self, count: int) -> "Weighting":
        """That of the first samples."""
        if self is UNWEIGHTED:
            return self
        mask, weights = (None if x is None else x[:count] for x in (self.mask, self.sample_weights))
        return Weighting(mask, weights, self.per_sample)


UNWEIGHTED = Weighting()


def _fitted_mask(mask: object, real: Tensor, fake: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise UserError(f"a mask must be a boolean tensor, True where a logit counts, not {found}")
    if real.shape != fake.shape:
        raise UserError(f"a mask needs logits of one shape, not {list(real.shape)} and {list(fake.shape)}")
    # Broadcasting would lay a mask of samples along the logits' last dimension.
    fitted = mask.view(-1, *[1] * (real.ndim - 1)) if mask.ndim == 1 else mask
    if fitted.ndim != real.ndim or any(
        m not in (1, n) for m, n in zip(fitted.shape, real.shape, strict=True)
    ):
        raise UserError(
            f"a mask of shape {list(mask.shape)} does not fit logits of shape {list(real.shape)}. "
            "Give it their shape, with 1 where it is to be broadcast, or one value for each sample"
        )
    return fitted.expand_as(real)


def for_scales(
    pairs: Sequence[tuple[Tensor, Tensor]],
    mask: Logits | None,
    sample_weights: Tensor | None,
    per_sample: bool,
) -> list[Weighting]:
    """The checked weighting of each scale's real and fake logits."""
    if mask is None and sample_weights is None and not per_sample:
        return [UNWEIGHTED] * len(pairs)
    shapes = [list(logits.shape) for pair in pairs for logits in pair]
    if not all(shape and shape[0] == shapes[0][0] for shape in shapes):
        raise UserError(f"all logits need the same number of samples first, but their shapes are {shapes}")
    if sample_weights is not None and (
        not isinstance(sample_weights, Tensor) or list(sample_weights.shape) != shapes[0][:1]
    ):
        raise UserError(f"sample_weights must be a tensor of shape {shapes[0][:1]}: one for each sample")
    if mask is None:
        return [Weighting(None, sample_weights, per_sample)] * len(pairs)
    masks = flatten(mask) if isinstance(mask, list | tuple) else [mask] * len(pairs)
    if len(masks) != len(pairs):
        raise UserError(f"there are {len(masks)} masks for {len(pairs)} scales")
    return [
        Weighting(_fitted_mask(each, *pair), sample_weights, per_sample)
        for each, pair in zip(masks, pairs, strict=True)
    ]


def for_penalty(scales: Sequence[Weighting]) -> Weighting:
    """That of one value for each sample. A sample counts if any of its logits does."""
    masks = [scale.mask.reshape(len(scale.mask), -1) for scale in scales if scale.mask is not None]
    return scales[0]._replace(mask=torch.cat(masks, 1).any(1)) if masks else scales[0]
