"""Spectral norm (Miyato et al., 2018) for all of a network's layers together."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.system.layout import flatten_channels_last

_FIRST_ROUNDS = 15  # From a random vector, one round would underestimate σ.


def _matrix(weight: Tensor, transposed: bool) -> Tensor:
    """A view of a channels-last weight, with a row for each output channel."""
    return (
        flatten_channels_last(weight).view(-1, weight.shape[1]).T
        if transposed
        else flatten_channels_last(weight)
    )


class SpectralNorm:
    """Divides weights by their largest singular value, and carries gradients back through that.

    The singular vectors of all layers are rows of two zero-padded matrices, so that everything but
    the products with the weights is one operation for the whole network.
    """

    def __init__(
        self,
        transposed: Mapping[str, bool],
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        iterations: int,
    ) -> None:
        self._iterations = iterations
        self.names = list(transposed)
        self._weights = [weights[name] for name in self.names]
        self._gradients = [gradients[name] for name in self.names]
        self._matrices = [_matrix(weights[name], transposed[name]) for name in self.names]
        self._gradient_matrices = [_matrix(gradients[name], transposed[name]) for name in self.names]
        rows, columns = zip(*(matrix.shape for matrix in self._matrices), strict=True)
        like = self._weights[0]
        self.u, self.v = like.new_zeros(len(rows), max(rows)), like.new_zeros(len(rows), max(columns))
        self.sigma, self._dots = like.new_ones(len(rows), 1), like.new_zeros(len(rows), 1)
        self._scaled_u = torch.zeros_like(self.u)
        self._us = [u[:length] for u, length in zip(self.u, rows, strict=True)]
        self._scaled_us = [u[:length] for u, length in zip(self._scaled_u, rows, strict=True)]
        self._vs = [v[:length] for v, length in zip(self.v, columns, strict=True)]
        self._sigmas = self.sigma.unbind()
        stream = torch.Generator().manual_seed(0)
        for u in self._us:
            u.copy_(torch.randn(len(u), generator=stream))
        self.settle()

    def settle(self) -> None:
        """Find the vectors of weights that are new."""
        for _ in range(_FIRST_ROUNDS):
            self.iterate()

    def iterate(self) -> None:
        """One round of power iterations."""
        for _ in range(self._iterations):
            self._power_iteration()

    def _power_iteration(self) -> None:
        for matrix, u, v in zip(self._matrices, self._us, self._vs, strict=True):
            torch.mv(matrix.T, u, out=v)
        F.normalize(self.v, out=self.v)
        for matrix, u, v in zip(self._matrices, self._us, self._vs, strict=True):
            torch.mv(matrix, v, out=u)
        torch.linalg.vector_norm(self.u, dim=1, keepdim=True, out=self.sigma)  # uᵀWv, for the new u.
        self.u.div_(self.sigma)

    def normalise(self, out: Mapping[str, Tensor]) -> None:
        for name, weight, sigma in zip(self.names, self._weights, self._sigmas, strict=True):
            torch.div(weight, sigma, out=out[name])

    def backward(self, of_normalised: Mapping[str, Tensor]) -> None:
        """Write each raw weight's gradient: G/σ − ⟨G/σ, W⟩ u vᵀ / σ."""
        layers = zip(self.names, self._weights, self._gradients, self._sigmas, self._dots[:, 0], strict=True)
        for name, weight, gradient, sigma, dot in layers:
            torch.div(of_normalised[name], sigma, out=gradient)
            torch.dot(
                flatten_channels_last(gradient).view(-1), flatten_channels_last(weight).view(-1), out=dot
            )
        torch.mul(self.u, self._dots / self.sigma, out=self._scaled_u)
        for matrix, u, v in zip(self._gradient_matrices, self._scaled_us, self._vs, strict=True):
            matrix.addmm_(u[:, None], v[None], alpha=-1)
