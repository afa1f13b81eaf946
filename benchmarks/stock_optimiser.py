"""Muon for a network's matrices and fused Adam for the rest, as one would write them in stock PyTorch."""

import math

import torch
from torch import Tensor, nn

from relfast.engine import muon


class StockOptimiser:
    def __init__(
        self,
        network: nn.Module,
        dtype: torch.dtype,
        iterations: int,
        compiled: bool = False,
    ) -> None:
        self._weights, self._dtype, self._iterations = list(network.parameters()), dtype, iterations
        self._matrices = [weight for weight in self._weights if weight.ndim > 1 and len(weight) > 1]
        others = [weight for weight in self._weights if weight.ndim == 1 or len(weight) == 1]
        self._rate = others[0].new_zeros(())
        self._adam = torch.optim.Adam(
            others, self._rate, (0.0, 0.99), fused=True, capturable=self._rate.is_cuda
        )
        self._muon = torch.compile(self._update, dynamic=False) if compiled else self._update

    def _update(self, gradients: list[Tensor]) -> None:
        for weight, gradient in zip(self._matrices, gradients, strict=True):
            x = gradient.movedim(1, -1).flatten(1)
            direction = muon.orthogonalise((x / x.norm().clamp(min=1e-7)).to(self._dtype), self._iterations)
            laid_out = direction.unflatten(1, weight.movedim(1, -1).shape[1:]).movedim(-1, 1)
            weight.addcmul_(laid_out, self._rate, value=-math.sqrt(max(x.shape)))

    def descend(self, loss: Tensor, rate: float | Tensor) -> None:
        loss.backward(inputs=self._weights)
        self._rate.fill_(rate)
        self._adam.step()
        with torch.no_grad():
            self._muon([weight.grad for weight in self._matrices])  # type: ignore[misc]
        for weight in self._weights:
            weight.grad = None
