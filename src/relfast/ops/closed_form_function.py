"""The closed form as one node of autograd's graph, so that any loss and penalty can be built on it."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from relfast.losses import twice
from relfast.ops import private
from relfast.ops.closed_form import ClosedForm, EdgeGradients
from relfast.ops.graph import Edge
from relfast.ops.tail import Tail


class ClosedTails:
    """The closed forms of several passes, which add up the gradients of the weights that they share."""

    def __init__(self, exposed: bool) -> None:
        """`exposed` says whether the caller holds tensors from inside the critic."""
        self.forms: list[ClosedForm] = []
        self.seeds: list[list[Tensor]] = []
        self.counts: list[tuple[int, int]] = []  # Of each pass's scales and entries.
        self._edges: list[Edge] = []  # Of the weights, and of the biases that are leaves.
        self._leaves: list[Tensor] = []  # What the other biases were computed from.
        self._exposed = exposed
        self.note_hooks()

    def apply(self, passes: Sequence[tuple[Tail, list[Tensor]]]) -> list[tuple[list[Tensor], list[Tensor]]]:
        """For each tail and its logits: the logits to make the loss from, and δ at the tail's entries."""
        inputs, parameters, leaves = list[Tensor](), dict[Edge, Tensor](), dict[int, Tensor]()
        for tail, logits in passes:
            self.forms.append(ClosedForm(tail))
            self.seeds.append([torch.ones_like(scale) for scale in logits])
            self.counts.append((len(logits), len(tail.entries)))
            inputs += [*logits, *tail.entries.values()]
            for rule in tail.rules.values():
                if rule.weight is not None:
                    parameters[rule.weight] = rule.operand()
                if rule.bias is not None and (leaf := private.leaf(rule.bias[0])) is not None:
                    parameters[rule.bias] = leaf
                elif rule.bias is not None:
                    leaves |= {id(leaf): leaf for leaf in tail.bias_leaves[rule.bias]}
        self._edges, self._leaves = list(parameters), list(leaves.values())
        results = iter(_ClosedForms.apply(self, *inputs, *parameters.values(), *self._leaves))
        return [
            (list(islice(results, scales)), list(islice(results, entries))) for scales, entries in self.counts
        ]

    def note_hooks(self) -> None:
        """Hooks that are registered after this are someone else's."""
        self._end = private.Moment.now()

    def gradients(
        self, upstream: Sequence[Tensor | None], watched: bool, retain: bool
    ) -> list[Tensor | None]:
        """The backward pass of `_ClosedForms`. The loss's gradient is left to autograd if it is `watched`."""
        found, stream = EdgeGradients(), iter(upstream)
        gradients: list[Tensor | None] = []
        for form, seeds, (scales, entries) in zip(self.forms, self.seeds, self.counts, strict=True):
            w, v = list(islice(stream, scales)), list(islice(stream, entries))
            if torch.is_grad_enabled():
                form.backward(seeds)  # δ depends on the weights, so now it needs a graph.
            gradients += [x if watched or not form.covers(scale) else None for scale, x in enumerate(w)]
            gradients += form.gradients([None] * scales if watched else w, v, found, retain)
        return gradients + self._parameter_gradients(found)

    def _parameter_gradients(self, found: EdgeGradients) -> list[Tensor | None]:
        of_leaves: Sequence[Tensor | None] = [None] * len(self._leaves)
        direct = [found.pop(edge, None) for edge in self._edges]
        if found:
            edges, graph = [GradientEdge(*edge) for edge in found], torch.is_grad_enabled()
            of_leaves = torch.autograd.grad(
                edges, self._leaves, list(found.values()), True, graph, allow_unused=True
            )
        return [*direct, *of_leaves]

    def are_watched(self) -> bool:
        """Whether someone may look at the loss's gradient inside the critic, which the closed form skips."""
        return self._end.has_later_hooks() or (self._exposed and private.backward_names_inputs())


class _ClosedForms(torch.autograd.Function):
    """From each pass's logits and entries to the logits again, and δ at the entries."""

    @staticmethod
    def forward(ctx: Any, tails: ClosedTails, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.tails = tails
        ctx.set_materialize_grads(False)
        outputs, stream = [], iter(inputs)
        for form, seeds, (scales, entries) in zip(tails.forms, tails.seeds, tails.counts, strict=True):
            logits = list(islice(stream, scales + entries))[:scales]
            outputs += [x.detach() for x in (*logits, *form.backward(seeds))]
        ctx.save_for_backward(tails.seeds[0][0])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (seed,) = ctx.saved_tensors  # After a pass that freed the graph, this raises autograd's usual error.
        # Both are facts of this backward pass, so they are read before another is nested in it.
        watched, retain = ctx.tails.are_watched(), private.backward_retains_graph()
        with twice.without_autocast(seed.device):
            work = partial(ctx.tails.gradients, upstream, watched, retain)
            return None, *private.with_whole_nodes(work, seed)
