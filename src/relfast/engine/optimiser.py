"""Adam, alone or with Muon for the layers' matrices, on flat buffers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from relfast.engine import half, muon
from relfast.ops.matrices import Layout, Shape


class Optimiser(NamedTuple):
    """Its learning rate comes with each step."""

    betas: tuple[float, float] = (0.0, 0.99)
    weight_decay: float = 0.0
    muon_iterations: int = 3  # With none, Adam takes the matrices too.


class OptimiserState:
    """Adam takes the first `split` entries of the flat buffers. The rest are matrices of these `shapes`."""

    def __init__(
        self,
        optimiser: Optimiser,
        weights: Tensor,
        gradient: Tensor,
        split: int,
        shapes: Sequence[Shape],
        dtype: torch.dtype,
    ) -> None:
        self._optimiser, self._weights, self._gradient, self._split = optimiser, weights, gradient, split
        self.mean, self.square = weights.new_zeros(split), weights.new_zeros(split)
        self.updates = torch.zeros((), device=weights.device)
        self._layout = Layout(split, shapes, muon.groups(shapes, weights.device), weights.device)
        dtype = torch.float32 if half.is_lacking(dtype, weights.device) else dtype
        slots = [weights.new_zeros(self._layout.slots, dtype=dtype) for _ in range(2)]
        self._normalised, self._directions = slots
        self._batches = [
            (x.squeeze(0), out.squeeze(0)) for x, out in zip(*map(self._layout.batches, slots), strict=True)
        ]

    def update(self, lr: Tensor, skipped: Tensor) -> None:
        """If the gradient is not finite, this changes nothing, and sets `skipped` to 1 in place of 0."""
        (beta1, beta2), weight_decay, iterations = self._optimiser
        if weight_decay:
            self._gradient[self._split :].add_(self._weights[self._split :], alpha=weight_decay)
        self._layout.gather(self._gradient, self._normalised, skipped)
        adam(
            [self._weights[: self._split]],
            [self._gradient[: self._split]],
            [self.mean],
            [self.square],
            [],
            [self.updates],
            fused=True,
            found_inf=skipped,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        for x, out in self._batches:
            muon.orthogonalise(x, iterations, out)
        self._layout.descend(self._weights, self._directions, lr)
