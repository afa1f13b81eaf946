"""Moves a network's matrices between its flat buffers and batches, in a few kernels however many they are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relfast.ops import extension

_SMALLEST_NORM = 1e-7  # As in csrc/matrices.h.
Shape = tuple[int, int]


class _Matrix(NamedTuple):
    """As in csrc/matrices.h."""

    start: int
    rows: int
    columns: int
    slot: int = 0
    row_stride: int = 0
    column_stride: int = 0

    def among(self, flat: Tensor) -> Tensor:
        return flat[self.start :][: self.rows * self.columns].view(self.rows, self.columns)

    def in_slot(self, slots: Tensor) -> Tensor:
        return slots[self.slot :].as_strided((self.rows, self.columns), (self.row_stride, self.column_stride))


def padded_shape(shapes: Sequence[Shape]) -> Shape:
    """What holds each of these matrices, with the tall ones transposed."""
    return max(map(min, shapes)), max(map(max, shapes))


class Layout:
    """A flat buffer holds `split` other entries, and then matrices of these `shapes`.

    Each of the `groups` lists the numbers of the matrices that share a batch. They are padded with zeros.
    The methods whose names start with `plain` are the references of the kernels.
    """

    def __init__(
        self, split: int, shapes: Sequence[Shape], groups: Sequence[Sequence[int]], device: torch.device
    ) -> None:
        starts = [split + sum(map(math.prod, shapes[:number])) for number in range(len(shapes))]
        self._matrices: list[_Matrix] = []
        self._batches: list[tuple[int, tuple[int, int, int]]] = []
        self.slots = 0
        for group in groups:
            rows, columns = padded_shape([shapes[n] for n in group]) if len(group) > 1 else shapes[group[0]]
            self._batches.append((self.slots, (len(group), rows, columns)))
            for number in group:
                is_turned = len(group) > 1 and shapes[number][0] > shapes[number][1]
                strides = (1, columns) if is_turned else (columns, 1)
                self._matrices.append(_Matrix(starts[number], *shapes[number], self.slots, *strides))
                self.slots += rows * columns
        spans = [_Matrix(0, 1, split), *self._matrices]
        longest = max(1, *(span.rows * span.columns for span in spans))
        self._table = torch.tensor(spans, device=device), longest, any(len(group) > 1 for group in groups)

    def batches(self, slots: Tensor) -> list[Tensor]:
        """A view of the slots for each group, count×rows×columns."""
        return [slots[start:][: math.prod(shape)].view(shape) for start, shape in self._batches]

    def plain_gather(self, gradient: Tensor, slots: Tensor, skipped: Tensor) -> None:
        skipped.copy_(~torch.linalg.vector_norm(gradient).isfinite())
        for matrix in self._matrices:
            values = matrix.among(gradient)
            unit = values / torch.linalg.vector_norm(values).clamp(min=_SMALLEST_NORM)
            matrix.in_slot(slots).copy_(torch.where(skipped > 0, 0, unit))

    def gather(self, gradient: Tensor, slots: Tensor, skipped: Tensor) -> None:
        """Puts each matrix into its slot, divided by its norm.

        If the gradient's norm is not finite, it puts zeros there, and sets `skipped` to 1 in place of 0.
        """
        if extension.available(gradient.device.type):
            extension.gather_matrices(gradient, slots, skipped, *self._table)
        else:
            self.plain_gather(gradient, slots, skipped)

    def plain_descend(self, weights: Tensor, slots: Tensor, lr: Tensor) -> None:
        for matrix in self._matrices:
            gain = math.sqrt(max(matrix.rows, matrix.columns))
            matrix.among(weights).addcmul_(matrix.in_slot(slots), lr, value=-gain)

    def descend(self, weights: Tensor, slots: Tensor, lr: Tensor) -> None:
        """Subtracts the slots. Where they hold orthogonal matrices, the entries move by about `lr`."""
        if extension.available(weights.device.type):
            extension.descend_matrices(weights, slots, lr, *self._table)
        else:
            self.plain_descend(weights, slots, lr)
