"""The input gradient of any critic, by autograd, made cheap to differentiate.

Autograd's own second derivatives waste most of their time in three places. Gates send tensors of
zeros back through the whole network; convolutions find their weight gradient as a dilated
convolution with batch and channels swapped; and batch norm takes dozens of passes over its input.
Each is replaced here by its rule, one operation at a time. Every other operation keeps autograd's
derivative, so there is no critic for which the result is wrong.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relfast.ops import private
from relfast.ops.graph import Operation
from relfast.ops.rule import Rule
from relfast.ops.rules import RULES, Gate, rule_for

# Autograd's second derivative of these is kept, less the zeros that it sends back.
_SENDING_ZEROS = ("pool", "reflection", "replication")
_IMPROVED = {
    name
    for name, recorded in private.NODES.items()
    if RULES[recorded.operation].is_rederived or any(part in recorded.operation for part in _SENDING_ZEROS)
}


class _Rederived(torch.autograd.Function):
    """A rule's Jᵀ δ as autograd computed it, with the rule's second derivative as its backward pass.

    The value comes in a list, which hides its own graph.
    """

    @staticmethod
    def forward(ctx: Any, rule: Rule, value: list[Tensor], delta: Tensor, *inputs: Tensor) -> Tensor:
        ctx.rule = rule
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, t: Tensor | None) -> tuple[Tensor | None, ...]:
        if t is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.rule.second_derivative(t, *ctx.saved_tensors)


def _first_only(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return gradients[0], *[None] * (len(gradients) - 1)


def _nothing(gradients: tuple[Any, ...]) -> tuple[None, ...]:
    return (None,) * len(gradients)


def _improve(rule: Rule, results: tuple[Any, ...], deltas: tuple[Any, ...]) -> tuple[Any, ...] | None:
    value, delta = results[0], deltas[0]
    if value is None:
        return None
    if rule.is_rederived:
        return _Rederived.apply(rule, [value], delta, *rule.second_derivative_inputs(delta, value)), *results[
            1:
        ]
    if private.is_backward_kernel(value.grad_fn):
        value.grad_fn.register_hook(_first_only)
    return None


def input_gradient(
    operations: Sequence[Operation],
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    x: Tensor,
    hooked: bool,
) -> Tensor:
    """The gradient of Σ seed · output with respect to `x`, with a graph, through these operations.

    If the critic is `hooked`, zeros are still sent back, as its hooks may not expect None in their place.
    """
    hooks = []
    for operation in operations:
        node = operation.edge[0]
        rule = rule_for(operation) if type(node).__name__ in _IMPROVED else None
        if rule is not None and not (hooked and (isinstance(rule, Gate) or not rule.is_rederived)):
            hooks.append(node.register_hook(partial(_improve, rule)))
    try:
        return torch.autograd.grad(outputs, x, seeds, create_graph=True)[0]
    finally:
        for hook in hooks:
            hook.remove()


def skip_untrained(operations: Sequence[Operation]) -> None:
    """Keeps later backward passes out of what precedes the first weight, such as a frozen backbone."""
    for operation in operations:
        if not operation.is_trained:
            operation.edge[0].register_prehook(_nothing)
