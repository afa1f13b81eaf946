"""A critic's gradients at its inputs, from the forward passes that gave its logits.

The results are ordinary tensors, from which any loss and any penalty can be made. Their backward pass is the
closed form in the critic's piecewise-linear tail, and autograd's, layer by layer, before that.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from relfast import twice
from relfast.ops import by_layer, private
from relfast.ops.closed_form import ClosedForm, EdgeGradients
from relfast.ops.graph import Edge
from relfast.ops.tail import Tail
from relfast.passes import Differentiate
from relfast.twice import InputGradients, Pass


class _Tails:
    """The closed forms of several passes, which add up the gradients of the weights that they share."""

    def __init__(self, tails: list[Tail], logits: list[list[Tensor]], exposed: bool) -> None:
        self.forms = [ClosedForm(tail) for tail in tails]
        self.seeds = [[torch.ones_like(scale) for scale in scales] for scales in logits]
        self.counts = [(len(scales), len(tail.entries)) for tail, scales in zip(tails, logits, strict=True)]
        self.exposed, self.end = exposed, private.Moment.now()
        self.weights: dict[Edge, Tensor] = {}
        self.biases: dict[Edge, Tensor] = {}  # Those that are leaves.
        self.derived_biases: dict[Edge, list[Tensor]] = {}
        for tail in tails:
            for rule in tail.rules.values():
                if rule.weight is not None and rule.weight not in self.weights:
                    self.weights[rule.weight] = rule.operand()
                if rule.bias is not None and (leaf := private.leaf(rule.bias[0])) is not None:
                    self.biases[rule.bias] = leaf
                elif rule.bias is not None:
                    self.derived_biases[rule.bias] = tail.bias_leaves[rule.bias]
        self.leaves = list({id(x): x for leaves in self.derived_biases.values() for x in leaves}.values())

    def take_parameters(self) -> list[Tensor]:
        """The tensors that `_parameter_gradients` is for. They are not kept, so autograd can free them."""
        tensors = [*self.weights.values(), *self.biases.values(), *self.leaves]
        self._edges = [*self.weights, *self.biases]
        self.weights.clear()
        return tensors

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
        of_leaves: Sequence[Tensor | None] = [None] * len(self.leaves)
        # A tensor that is both a weight and a bias has one entry, which must be handed on once.
        direct = [found.pop(edge, None) for edge in self._edges]
        if found:
            edges, graph = [GradientEdge(*edge) for edge in found], torch.is_grad_enabled()
            of_leaves = torch.autograd.grad(
                edges, self.leaves, list(found.values()), True, graph, allow_unused=True
            )
        return [*direct, *of_leaves]

    def are_watched(self) -> bool:
        """Whether someone may look at the loss's gradient inside the critic, which the closed form skips."""
        return self.end.has_later_hooks() or (self.exposed and private.backward_names_inputs())


class _ClosedForms(torch.autograd.Function):
    """From each pass's logits and entries to the logits again, and δ at the entries."""

    @staticmethod
    def forward(ctx: Any, tails: _Tails, *inputs: Tensor) -> tuple[Tensor, ...]:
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


def _method(tail: Tail, has_loss: bool) -> tuple[str, str | None]:
    if any(operation.is_trained for operation in tail.head):
        return "layer by layer", tail.obstacle
    if has_loss and not tail.has_one_backward_pass:
        return "closed form with two backward passes", tail.mixing
    return "closed form", None


def start_differentiating() -> Differentiate:
    """Call this before the critic. It returns `_input_gradients`, less its first argument."""
    return partial(_input_gradients, private.Moment.now())


def _input_gradients(
    start: private.Moment, passes: Sequence[Pass], has_loss: bool, exposed: bool
) -> InputGradients:
    """The gradient of the sum of each pass's logits. Make the loss from the logits that come back.

    Args:
        start: A moment before the critic's first call.
        has_loss: Whether a loss will be made from these logits.
        exposed: Whether the caller holds tensors from inside the critic.
    """
    tails = [
        Tail(each.logits, each.x, start, "loss and penalty" if has_loss else "penalty") for each in passes
    ]
    logits, gradients = [each.logits for each in passes], []
    closed = [index for index, tail in enumerate(tails) if tail.rules]
    with twice.without_autocast(passes[0].x.device):
        if closed:
            shared = _Tails([tails[i] for i in closed], [logits[i] for i in closed], exposed)
            inputs = [x for i in closed for x in (*logits[i], *tails[i].entries.values())]
            results = iter(_ClosedForms.apply(shared, *inputs, *shared.take_parameters()))
        for index, (each, tail) in enumerate(zip(passes, tails, strict=True)):
            if tail.graph.start is None:
                raise twice.no_dependence()
            outputs, seeds = list(tail.entries.values()), []
            if tail.rules:
                logits[index] = list(islice(results, len(each.logits)))
                seeds = list(islice(results, len(outputs)))
            if not tail.head:
                gradients.append(seeds[0])
                continue
            for scale, output in zip(each.logits, tail.graph.outputs, strict=True):
                if output is not None and output not in tail.rules:
                    outputs.append(scale)
                    seeds.append(torch.ones_like(scale))
            with twice.differentiable(each.x.device):  # Checkpointing runs the critic again.
                gradients.append(by_layer.input_gradient(tail, outputs, seeds, each.x, has_loss))
            if not tail.is_hooked and not exposed:
                by_layer.skip_untrained(tail.head)
    if closed:
        shared.end = private.Moment.now()
    return InputGradients(logits, gradients, *_method(tails[0], has_loss))
