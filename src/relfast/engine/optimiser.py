"""Adam, alone or with Muon for the layers' matrices, on flat buffers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from relfast.engine import half, muon


class Optimiser(NamedTuple):
    """Its learning rate comes with each step."""

    betas: tuple[float, float] = (0.0, 0.99)
    weight_decay: float = 0.0
    uses_muon: bool = True


class OptimiserState:
    """Adam takes the first `split` entries of the flat buffers. `matrices` are views of the rest."""

    def __init__(
        self,
        optimiser: Optimiser,
        weights: Tensor,
        gradient: Tensor,
        split: int,
        matrices: Sequence[tuple[Tensor, Tensor]],
        dtype: torch.dtype,
    ) -> None:
        self._optimiser, self._weights, self._gradient = optimiser, weights, gradient
        self._split, self._matrices, self._dtype = split, matrices, dtype
        self.mean, self.square = weights.new_zeros(split), weights.new_zeros(split)
        self.updates = torch.zeros((), device=weights.device)
        self._muon = half.adapted(muon.update, dtype, weights.device)

    def update(self, lr: Tensor, skipped: Tensor) -> None:
        """Where `skipped` is 1, nothing changes."""
        (beta1, beta2), weight_decay, _ = self._optimiser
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
        if self._matrices:
            rest = self._gradient[self._split :]
            if weight_decay:
                rest.add_(self._weights[self._split :], alpha=weight_decay)
            rest.nan_to_num_(0, 0, 0)
            rate = lr * (1 - skipped)
            for weight, gradient in self._matrices:
                self._muon(weight, gradient, rate, self._dtype)
