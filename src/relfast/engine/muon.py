"""Muon's direction (Jordan et al., 2024), without its momentum, which makes a GAN oscillate.

A few directions, such as overall brightness, make up most of a layer's gradient. Muon gives every direction a
step of the same size. torch's own reads its learning rate on the host, so it cannot be captured in a graph.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from relfast.ops.matrices import Shape, padded_shape

# By the number of iterations, the a, b and c of each one's aσ + bσ³ + cσ⁵. Five are Jordan's. In the others,
# each is the nearest to 1 over what the one before leaves (Amsel et al., 2025), with 2 % left for rounding.
_POLYNOMIALS = {
    3: [(7.2374, -19.6197, 13.7869), (3.8761, -3.2429, 0.7124), (2.6741, -1.9241, 0.4205)],
    4: [
        (7.2374, -19.6197, 13.7869),
        (4.0582, -3.4589, 0.7642),
        (4.006, -3.3969, 0.7493),
        (2.8276, -2.041, 0.4325),
    ],
    5: [(3.4445, -4.7750, 2.0315)] * 5,
}
# The arithmetic that padding may add to an iteration, to save its three launches. It is an estimate.
_SPARE_FLOPS = {"cuda": 1.5e9}


def _whole_factor(gram: Tensor, iterations: int) -> Tensor:
    """What all the iterations together multiply X by, from X Xᵀ alone.

    For a wide X that takes far less arithmetic, but more launches, and half precision is too coarse for it.
    """
    whole = None
    for number, (a, b, c) in enumerate(_POLYNOMIALS[iterations], 1):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        whole = factor if whole is None else factor @ whole
        if number < iterations:
            gram = factor @ gram @ factor
    assert whole is not None
    return whole


def orthogonalise(x: Tensor, iterations: int, out: Tensor | None = None) -> Tensor:
    """About U Vᵀ, for a matrix U S Vᵀ whose norm is at most 1, or for each of a batch of them.

    Singular values end within 0.4 of 1, if they are above 0.01 with three iterations, or 0.002 with more.
    """
    if x.shape[-2] > x.shape[-1]:
        return orthogonalise(x.mT, iterations, None if out is None else out.mT).mT
    if x.is_cpu and x.ndim == 2 and x.element_size() >= 4 and x.shape[1] >= 2 * len(x):
        return torch.mm(_whole_factor(x @ x.T, iterations), x, out=out)
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for number, (a, b, c) in enumerate(_POLYNOMIALS[iterations], 1):
        gram = x @ x.mT
        factor = add_product(gram, gram, gram, beta=b, alpha=c)
        x = add_product(x, factor, x, beta=a, out=out if number == iterations else None)
    return x


def flops(rows: int, columns: int) -> int:
    """Of the three products in one iteration."""
    short, long = sorted((rows, columns))
    return 2 * short**2 * (2 * long + short)


def groups(shapes: Sequence[Shape], device: torch.device) -> list[list[int]]:
    """The numbers of the matrices that are to share a batch. A CPU is fastest with each alone."""

    def work(group: list[int]) -> int:
        return len(group) * flops(*padded_shape([shapes[number] for number in group]))

    found: list[list[int]] = []
    for number in sorted(range(len(shapes)), key=lambda number: sorted(shapes[number]), reverse=True):
        added = [work([*group, number]) - work(group) - work([number]) for group in found]
        if added and min(added) < _SPARE_FLOPS.get(device.type, 0):
            found[added.index(min(added))].append(number)
        else:
            found.append([number])
    return found
