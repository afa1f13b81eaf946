"""A critic's gradients at its inputs, from the forward passes that gave its logits.

The results are ordinary tensors, from which any loss and any penalty can be made. Their backward pass is the
closed form in the critic's piecewise-linear tail, and autograd's, layer by layer, before that.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from relfast.losses import twice
from relfast.losses.passes import Differentiate
from relfast.losses.twice import InputGradients, Pass
from relfast.ops import by_layer, private
from relfast.ops.closed_form_function import ClosedTails
from relfast.ops.tail import Tail, Use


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
    use: Use = "loss and penalty" if has_loss else "penalty"
    tails = [Tail(each.logits, each.x, start, use) for each in passes]
    if any(tail.graph.start is None for tail in tails):
        raise twice.no_dependence()
    closed = [(tail, each.logits) for tail, each in zip(tails, passes, strict=True) if tail.rules]
    node, logits, gradients = ClosedTails(exposed), [], []
    with twice.without_autocast(passes[0].x.device):
        results = iter(node.apply(closed) if closed else [])
        for each, tail in zip(passes, tails, strict=True):
            for_loss, deltas = next(results) if tail.rules else (each.logits, [])
            logits.append(for_loss)
            gradients.append(_through_head(tail, each, deltas, has_loss) if tail.head else deltas[0])
            if not tail.is_hooked and not exposed:
                by_layer.skip_untrained(tail.head)
    node.note_hooks()
    return InputGradients(logits, gradients, *_method(tails[0], has_loss))


def _through_head(tail: Tail, forward: Pass, deltas: list[Tensor], has_loss: bool) -> Tensor:
    """Carries δ on from the tail's entries, and from the logits that are not the tail's, to the samples."""
    outputs, seeds = list(tail.entries.values()), list(deltas)
    for scale, output in zip(forward.logits, tail.graph.outputs, strict=True):
        if output is not None and output not in tail.rules:
            outputs.append(scale)
            seeds.append(torch.ones_like(scale))
    with twice.differentiable(forward.x.device):  # Checkpointing runs the critic again.
        return by_layer.input_gradient(tail, outputs, seeds, forward.x, has_loss)
