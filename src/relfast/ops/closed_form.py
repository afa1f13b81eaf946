"""The gradients of a loss and a penalty through piecewise-linear operations, without a second derivative.

Write a layer as z = W a + b. One backward pass, with seed 1 on every logit, gives δ = ∂C/∂z for each
layer and g = ∂C/∂x. Let v = ∂penalty/∂g. Sending v forward through the layers, with gates frozen and no
biases, gives a tangent t beside each a. With λ = ∂loss/∂z,

    ∂/∂W = δ ⊗ t + λ ⊗ a        ∂/∂b = Σ λ

Where each row of z affects one logit alone, λ = w δ, with w = ∂loss/∂logit. Then

    ∂/∂W = δ ⊗ (w a + t)        ∂/∂b = Σ w δ

and the layer costs four passes, where autograd takes six. Elsewhere λ needs a second backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relfast.ops import private
from relfast.ops.graph import Edge, Operation
from relfast.ops.rule import Rule
from relfast.ops.tail import Tail


class EdgeGradients(dict[Edge, Tensor]):
    """The gradients of weights and biases, as the layers received them."""

    def add(self, edge: Edge, gradient: Tensor, is_new: bool) -> None:
        """A gradient that `is_new` shares its memory with nothing."""
        if (earlier := self.get(edge)) is not None:
            gradient = gradient.add_(earlier) if is_new else gradient + earlier
        self[edge] = gradient


def _accumulate(totals: dict[Operation, Tensor], operation: Operation, gradient: Tensor) -> None:
    totals[operation] = totals[operation] + gradient if operation in totals else gradient


def by_row(w: Tensor, like: Tensor) -> Tensor:
    """One number for each logit, shaped to multiply that logit's rows of `like`."""
    if w.numel() != len(like):
        w = w.reshape(-1, 1).expand(-1, len(like) // w.numel())
    return w.reshape(-1, *[1] * (like.ndim - 1)).to(like.device)


class ClosedForm:
    """Call `backward`, and then `gradients`. Both are differentiable when a graph is being recorded."""

    def __init__(self, tail: Tail) -> None:
        self.rules, self._scales, self._outputs = tail.rules, tail.scales, tail.graph.outputs
        self._entries = list(tail.entries)
        self._deltas: dict[Operation, Tensor] = {}
        # Where λ = w δ ends: an operation, a scale, and what that scale adds to the operation's δ.
        self._handovers: list[tuple[Operation, int, Tensor]] = []
        # How many tangents are computed from each. After the last weight there are none.
        self._readers: dict[Operation, int] = {}
        for operation, rule in reversed(self.rules.items()):
            if rule.weight is not None or operation in self._readers:
                for source in operation.inputs:
                    self._readers[source] = self._readers.get(source, 0) + 1

    def covers(self, scale: int) -> bool:
        return self._outputs[scale] in self.rules

    def backward(self, seeds: Sequence[Tensor]) -> list[Tensor]:
        """δ at each of the tail's entries, from a seed for each scale."""
        self._handovers = []
        deltas: dict[Operation, Tensor] = {}
        for output, seed in zip(self._outputs, seeds, strict=True):
            if output in self.rules:
                _accumulate(deltas, output, seed)
        for operation, rule in reversed(self.rules.items()):
            delta, scale = deltas.pop(operation), self._scales.get(operation)
            if rule.weight is not None or (rule.bias is not None and scale is not None):
                self._deltas[operation] = delta
            for source, gradient in zip(operation.inputs, self._input_gradients(rule, delta), strict=True):
                _accumulate(deltas, source, gradient)
                if scale is not None and source.is_trained and source not in self._scales:
                    self._handovers.append((source, scale, gradient))
        return [deltas[entry] for entry in self._entries]

    def gradients(
        self,
        w: Sequence[Tensor | None],
        v: Sequence[Tensor | None],
        found: EdgeGradients,
        retain: bool = False,
    ) -> list[Tensor | None]:
        """Adds the weights' and biases' gradients to `found`, and returns λ at each entry.

        `w` is the loss's gradient at each scale's logits, and `v` the penalty's at what `backward` returned.
        """
        deltas = dict(self._deltas) if retain else self._deltas
        tangents = {}
        if any(t is not None for t in v):
            for entry, t in zip(self._entries, v, strict=True):
                like = entry.result
                tangents[entry] = (
                    torch.zeros(like.shape, dtype=like.dtype, device=like.device) if t is None else t
                )
        self._forward(w, tangents, deltas, found)
        lambdas: dict[Operation, Tensor] = {}
        for operation, scale, delta in self._handovers:
            if (of_scale := w[scale]) is not None:
                _accumulate(lambdas, operation, delta * by_row(of_scale, delta).to(delta.dtype))
        for output, of_scale in zip(self._outputs, w, strict=True):
            if output in self.rules and output not in self._scales and of_scale is not None:
                _accumulate(lambdas, output, of_scale)
        if not retain:
            self._handovers = []
        if lambdas:
            self._second_backward(lambdas, found)
        return [lambdas.get(entry) for entry in self._entries]

    def _forward(
        self,
        w: Sequence[Tensor | None],
        tangents: dict[Operation, Tensor],
        deltas: dict[Operation, Tensor],
        found: EdgeGradients,
    ) -> None:
        """The tangents, and every term that has δ in it."""
        unread, penalised = self._readers.copy(), bool(tangents)
        for operation, rule in self.rules.items():
            t = []
            if penalised and (rule.weight is not None or operation in unread):
                for source in operation.inputs:
                    unread[source] -= 1
                    t.append(tangents[source] if unread[source] else tangents.pop(source))
            if t and operation in unread:
                tangent, dtype = rule.tangent(self._operand(rule), *t), operation.result.dtype
                tangents[operation] = tangent if tangent.dtype is dtype else tangent.to(dtype)
            if (delta := deltas.pop(operation, None)) is None:
                continue
            of_scale = w[self._scales[operation]] if operation in self._scales else None
            if rule.weight is not None and (t or of_scale is not None):
                u = t[0] if of_scale is None else self._layer_input(rule, of_scale, t[0] if t else None)
                found.add(rule.weight, rule.weight_gradient(rule.operand(), u, delta), is_new=True)
            if rule.bias is not None and of_scale is not None:
                _add_bias_gradient(found, rule, self._weighted_rows(rule, of_scale, delta))

    def _second_backward(self, lambdas: dict[Operation, Tensor], found: EdgeGradients) -> None:
        for operation, rule in reversed(self.rules.items()):
            if (gradient := lambdas.pop(operation, None)) is None:
                continue
            if rule.weight is not None:
                found.add(
                    rule.weight, rule.weight_gradient(rule.operand(), rule.layer_input(), gradient), True
                )
            if rule.bias is not None:
                _add_bias_gradient(found, rule, gradient)
            if any(source.is_trained for source in operation.inputs):
                for source, part in zip(operation.inputs, self._input_gradients(rule, gradient), strict=True):
                    if source.is_trained:
                        _accumulate(lambdas, source, part)

    def _input_gradients(self, rule: Rule, delta: Tensor) -> list[Tensor]:
        gradients = []
        for source, gradient in zip(rule.operation.inputs, rule.input_gradients(delta), strict=True):
            result = source.result
            if gradient.shape != result.shape:
                gradient = gradient.sum_to_size(result.shape)
            gradients.append(gradient if gradient.dtype is result.dtype else gradient.to(result.dtype))
        return gradients

    def _operand(self, rule: Rule) -> Any:
        return rule.operand()

    def _layer_input(self, rule: Rule, w: Tensor, t: Tensor | None) -> Tensor:
        """w a + t"""
        a = rule.layer_input()
        w = by_row(w, a).to(a.dtype)
        return a * w if t is None else torch.addcmul(t, a, w)

    def _weighted_rows(self, rule: Rule, w: Tensor, delta: Tensor) -> Tensor:
        """w δ, already summed over the positions that share a bias, as that makes the product small."""
        rows = delta.sum_to_size(len(delta), *rule.bias_shape()[1:])
        return rows * by_row(w, rows)


def _add_bias_gradient(found: EdgeGradients, rule: Rule, gradient: Tensor) -> None:
    assert rule.bias is not None
    total = gradient.sum_to_size(rule.bias_shape()).reshape(private.result(*rule.bias).shape)
    found.add(rule.bias, total, is_new=False)
