"""The table of rules, one for each kind of operation, and those of the operations that have no weights.

An operation that is not here, or whose rule does not hold for the way it was called, is left to autograd.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relfast.ops import private
from relfast.ops.batch_norm_rule import BatchNorm
from relfast.ops.cpu_rules import faster_rule
from relfast.ops.graph import Operation
from relfast.ops.layer_rules import Convolution, LearntGate, MatrixProduct, Product, Sum, VectorProduct
from relfast.ops.rule import Rule, aten


class Gate(Rule):
    """A gate is its own transpose, so its backward kernel also gives its tangent."""

    is_rederived = True  # Autograd sends a tensor of zeros back through the whole network.
    operand_has_rows = True

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        if self.name == "relu":
            return aten.threshold_backward.default(t[0], operand, 0)
        if self.name == "leaky_relu":
            return aten.leaky_relu_backward.default(t[0], operand, *self.settings, False)
        return aten.hardsigmoid_backward.default(t[0], operand)


class Elementwise(Rule):
    """Clamps, dropout and other choices of a slope for each element. The node itself applies the slopes."""

    takes_rows = False

    def prepare(self) -> bool:
        operation = self.operation
        return not operation.constants and all(x.result.shape == self.shape for x in operation.inputs)

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        terms = [self.input_gradients(part.to(self.operation.result.dtype))[i] for i, part in enumerate(t)]
        return sum(terms[1:], terms[0])


class Quotient(Rule):
    def prepare(self) -> bool:
        self.keeps_rows, self.takes_rows = self.inputs_have_rows(), self.operand().ndim == 0
        return super().prepare()

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return t[0] / operand


class Reshape(Rule):
    """Views, copies and casts. Rows may be split or merged, as when channels are folded into the batch."""

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        shape = (-1, *self.shape[1:]) if self.shape else ()
        return t[0].reshape(shape).to(self.operation.result.device)


class Restride(Reshape):
    """Global average pooling with channels last: a mean, with new strides for its dimensions of size 1."""

    def prepare(self) -> bool:
        (strides, offset), source = self.settings, self.operation.inputs[0]
        is_mean = private.operation_of(source.edge[0]) == "mean" and source.result.shape == self.shape
        # A mean's result is contiguous, so contiguous strides leave each value where it was.
        kept = (
            size == 1 or strides[i] == math.prod(self.shape[i + 1 :]) for i, size in enumerate(self.shape)
        )
        return is_mean and not offset and all(kept)


class Rearrangement(Rule):
    def prepare(self) -> bool:
        if self.name == "permute":
            self.keeps_rows = self.spares_rows(*self.settings[0][1:])
        elif self.name in ("flip", "roll"):  # With no dimensions, `roll` flattens.
            self.keeps_rows = bool(self.settings[-1]) and self.spares_rows(*self.settings[-1])
        else:
            self.keeps_rows = self.name == "transpose" and self.spares_rows(*self.settings)
        return super().prepare()


class Broadcast(Rule):
    takes_rows = False

    def prepare(self) -> bool:
        self.keeps_rows = self.inputs_have_rows()
        return super().prepare()

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        return t[0].expand(self.shape) if self.name == "expand" else t[0].repeat(self.settings[0])


class Slice(Rule):
    def prepare(self) -> bool:
        self.takes_rows = self.spares_rows(self.settings[0])
        # Indexing with `[:, :2]` may record a slice of all rows first.
        self.keeps_rows = self.takes_rows or (self.name == "slice" and self.inputs_have_rows())
        return super().prepare()


class Split(Rule):
    """One of the parts."""

    def prepare(self) -> bool:
        self.keeps_rows = self.spares_rows(self.settings[-1])
        return super().prepare()

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        return super().tangent(operand, *t)[self.operation.edge[1]]

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        source = self.operation.inputs[0].result
        gradient = delta.new_zeros(source.shape)
        # The parts that `split` gives may not be written to when a graph is recorded.
        with torch.no_grad():
            part = self.tangent(None, gradient)
        gradient.as_strided(part.shape, part.stride(), part.storage_offset()).copy_(delta)
        return (gradient,)


class Concatenation(Rule):
    def prepare(self) -> bool:
        operation = self.operation
        self.keeps_rows = self.spares_rows(self.settings[0], of=len(self.shape))
        self.takes_rows = len(operation.inputs) == len(operation.arguments)
        return not operation.constants and all(0 not in source.result.shape for source in operation.inputs)

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        if self.takes_rows:
            return getattr(torch, self.name)(t, *self.settings)
        # Some parts are constant, such as a label's map. The node's gradients show the others' places.
        whole = torch.zeros(self.shape, dtype=self.operation.result.dtype, device=t[0].device)
        with torch.no_grad():
            places = self.input_gradients(torch.empty_like(whole, device="meta"))
        for place, part in zip(places, t, strict=True):
            whole.as_strided(place.shape, place.stride(), place.storage_offset()).copy_(part)
        return whole


class Gather(Rule):
    """Each sample's logit for its own class."""

    operand_has_rows = True

    def prepare(self) -> bool:
        self.keeps_rows = self.spares_rows(*self.settings) and self.inputs_have_rows()
        return super().prepare()

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return t[0].gather(self.settings[0], operand)


class Index(Rule):
    keeps_rows = False  # Only the indices' values could tell, and those are on the device.

    def tangent(self, operand: Sequence[Tensor | None], *t: Tensor) -> Tensor:
        return aten.index.Tensor(t[0], list(operand))


class Reduction(Rule):
    def prepare(self) -> bool:
        # No dimensions means all of them.
        self.keeps_rows = bool(self.settings and self.settings[0]) and self.spares_rows(*self.settings[0])
        return super().prepare()


class Extreme(Rule):
    """The largest or smallest value along some dimensions. The node knows where each was."""

    takes_rows = False

    def prepare(self) -> bool:
        dimensions = self.settings[0]
        self.settings[0] = dimensions = dimensions if isinstance(dimensions, tuple) else (dimensions,)
        self.keeps_rows = bool(dimensions) and self.spares_rows(*dimensions)
        return super().prepare()

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        (chosen,) = self.input_gradients(t[0].new_ones(self.shape))
        return (t[0] * chosen).sum(*self.settings)


class Padding(Rule):
    """With any constant. The tangent is padded with zeros."""

    def prepare(self) -> bool:
        self.keeps_rows = not any(self.settings[0][2 * len(self.shape) - 2 :])
        return super().prepare()


class AdaptivePool(Rule):
    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        return getattr(aten, self.name)(
            t[0], self.shape[-2:] if self.name.endswith("2d") else self.shape[-3:]
        )


class MaxPool(Rule):
    operand_has_rows = True

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        first = -2 if self.name.endswith("2d") else -3
        return t[0].flatten(first).gather(-1, operand.flatten(first)).view(operand.shape)


class Warp(Rule):
    """`grid_sample`, with a grid that needs no gradient."""

    is_rederived = True  # Older versions of torch have no second derivative for it.
    operand_has_rows = True

    def tangent(self, operand: Any, *t: Tensor) -> Tensor:
        return torch.grid_sampler_2d(t[0], operand, *self.settings)


RULES: dict[str, type[Rule]] = {
    "convolution": Convolution,
    **dict.fromkeys(["addmm", "mm", "bmm"], MatrixProduct),
    "mv": VectorProduct,
    "mul": Product,
    "div": Quotient,
    **dict.fromkeys(["add", "sub"], Sum),
    **dict.fromkeys(["relu", "leaky_relu", "hardsigmoid"], Gate),
    "prelu": LearntGate,
    "elementwise": Elementwise,
    "reshape": Reshape,
    "as_strided": Restride,
    **dict.fromkeys(["permute", "transpose", "t", "flip", "roll"], Rearrangement),
    **dict.fromkeys(["expand", "repeat"], Broadcast),
    **dict.fromkeys(["slice", "select", "unfold"], Slice),
    **dict.fromkeys(["split", "split_with_sizes", "unbind"], Split),
    **dict.fromkeys(["cat", "stack"], Concatenation),
    "gather": Gather,
    "index": Index,
    **dict.fromkeys(["sum", "mean"], Reduction),
    "extreme": Extreme,
    "constant_pad_nd": Padding,
    **dict.fromkeys(["adaptive_avg_pool2d", "adaptive_avg_pool3d"], AdaptivePool),
    **dict.fromkeys(["max_pool2d", "max_pool3d"], MaxPool),
    **dict.fromkeys(private.RESAMPLINGS, Rule),
    "grid_sampler_2d": Warp,
    "batch_norm": BatchNorm,
}


def rule_for(operation: Operation) -> Rule | None:
    recorded = private.recording(operation.edge[0])
    if recorded is None or operation.result.dtype.is_complex:
        return None
    rule = RULES[recorded.operation](operation, recorded)
    if rule.name in ("convolution", "upsample_bilinear2d") and (faster := faster_rule(rule)):
        rule = faster(operation, recorded)
    return rule if 0 not in rule.shape and rule.prepare() else None
