"""Muon's update (Jordan et al., 2024), without its momentum, which makes a GAN oscillate.

A few directions, such as overall brightness, make up most of a layer's gradient. Muon gives every direction a
step of the same size. torch's own reads its learning rate on the host, so it cannot be captured in a graph.
"""

import math

import torch
from torch import Tensor

# Jordan's Newton–Schulz iteration, which brings singular values near 1 quickly rather than exactly.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS, _SMALLEST_NORM = 5, 1e-7


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """About U Vᵀ, for the matrix U S Vᵀ."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, dtype).T
    x = (matrix / torch.linalg.vector_norm(matrix).clamp(min=_SMALLEST_NORM)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def flops(rows: int, columns: int) -> int:
    """Of the three products in each iteration."""
    short, long = sorted((rows, columns))
    return _ITERATIONS * 2 * short**2 * (2 * long + short)


def update(weight: Tensor, gradient: Tensor, lr: Tensor, dtype: torch.dtype) -> None:
    """Both are matrices. The entries move by about `lr`, as they would under Adam."""
    weight.addcmul_(orthogonalised(gradient, dtype), lr, value=-math.sqrt(max(weight.shape)))
