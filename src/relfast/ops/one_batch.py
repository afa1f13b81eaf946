"""The closed form for reals, fakes and mixed samples that went through the critic as one batch.

Each layer then has one weight gradient for the whole update, and tangents only for the penalised samples.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from relfast.ops.closed_form import ClosedForm, EdgeGradients, by_row
from relfast.ops.graph import Operation
from relfast.ops.layer_rules import Convolution
from relfast.ops.rule import Rule
from relfast.ops.rules import Rearrangement, Reshape, Slice, Split
from relfast.ops.tail import Tail

_TINY = 1e-18  # Stands in for a weight of zero, and leaves room below it in float32.


class OneBatch(ClosedForm):
    """For a tail that `takes_any_rows`. Use it under `no_grad`.

    `w` is ∂loss/∂logit for the leading samples. The others count only in the penalty. `input_gradient` is
    ∂C/∂x for the `wanted` samples, which include the `penalised` ones.
    """

    def __init__(self, tail: Tail, logits: Tensor, w: Tensor, penalised: slice, wanted: slice) -> None:
        super().__init__(tail)
        ((self._start, x),) = tail.entries.items()
        self._samples, self._w = len(x), w
        self._penalised, self._wanted = penalised, wanted
        self._uses = Counter(source for operation in self.rules for source in operation.inputs)
        # Seeding with w saves multiplying every activation by it. Where a sample's own input gradient is
        # wanted too, that and v are divided by w instead, for which float16 lacks the range.
        overlaps = wanted.start < len(w)
        self._seeded = not overlaps or x.dtype != torch.float16
        self._divides = overlaps and self._seeded
        if self._divides:
            w = torch.where(w.abs() < _TINY, _TINY, w)
        seed = F.pad(w, (0, len(x) - len(w)), value=1) if self._seeded else torch.ones_like(logits)
        self._seed = seed.view(-1)
        (g,) = self.backward([seed.view_as(logits)])
        self.input_gradient = g / by_row(self._seed[wanted], g).to(g.dtype) if self._divides else g

    def parameter_gradients(self, parameters: Sequence[Tensor], v: Tensor | None) -> tuple[Tensor, ...]:
        """This uses up the pass: the samples and the activations are overwritten."""
        if v is not None and self._divides:
            v = v / by_row(self._seed[self._penalised], v).to(v.dtype)
        found = EdgeGradients()
        self.gradients([self._w], [v], found)
        edges = [GradientEdge(*edge) for edge in found]
        return torch.autograd.grad(edges, parameters, list(found.values()), materialize_grads=True)

    def _rows(self, tensor: Tensor, samples: slice) -> Tensor:
        each = len(tensor) // self._samples
        return tensor[samples.start * each : samples.stop * each]

    def _input_gradients(self, rule: Rule, delta: Tensor) -> list[Tensor]:
        sources = rule.operation.inputs
        if isinstance(rule, Convolution) and sources[0] is self._start:
            # The step back to three channels is a slow one, so it is taken for no more samples than need it.
            return list(rule.input_gradients(delta[self._wanted]))
        gradients = zip(sources, super()._input_gradients(rule, delta), strict=True)
        return [g[self._wanted] if source is self._start else g for source, g in gradients]

    def _operand(self, rule: Rule) -> Any:
        return self._rows(rule.operand(), self._penalised) if rule.operand_has_rows else rule.operand()

    def _is_shared(self, operation: Operation) -> bool:
        """Whether something else may still read the memory that this result lies in."""
        rule = self.rules.get(operation)
        if isinstance(rule, Reshape | Rearrangement) and self._is_shared(operation.inputs[0]):
            return True
        return self._uses[operation] > 1 or isinstance(rule, Slice | Split)

    def _layer_input(self, rule: Rule, w: Tensor, t: Tensor | None) -> Tensor:
        """w a + t in place of a, where each is zero outside its own samples."""
        a = rule.layer_input().detach()
        if self._is_shared(rule.operation.inputs[0]):
            a = a.clone()
        if not self._seeded:
            # w is not cast to half precision: a relativistic loss's w sum to zero only until rounded.
            with_loss = self._rows(a, slice(0, len(w)))
            with_loss.mul_(by_row(w, with_loss))
        if t is not None and self._penalised.start >= len(w):
            self._rows(a, self._penalised).copy_(t)
        elif t is not None:
            self._rows(a, self._penalised).add_(t)
        return a

    def _weighted_rows(self, rule: Rule, w: Tensor, delta: Tensor) -> Tensor:
        delta = self._rows(delta, slice(0, len(w)))
        return delta if self._seeded else super()._weighted_rows(rule, w, delta)
