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
from relfast.ops.tail import Tail

# Autograd's second derivative of these is kept, less the zeros that it sends back.
_SENDING_ZEROS = ("pool", "reflection", "replication")
_AVOIDING_ZEROS = {
    name for name, rule in RULES.items() if rule is Gate or any(n in name for n in _SENDING_ZEROS)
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
        inputs = rule.second_derivative_inputs(delta, value)
        return _Rederived.apply(rule, [value], delta, *inputs), *results[1:]
    if private.is_backward_kernel(value.grad_fn):
        value.grad_fn.register_hook(_first_only)
    return None


def _gains(operation: Operation, hooked: bool, has_loss: bool) -> bool:
    name = private.operation_of(operation.edge[0])
    if name not in _AVOIDING_ZEROS:
        return name is not None and RULES[name].is_rederived
    if hooked:  # A hook may not expect None in place of the zeros.
        return False
    # Beside a loss's gradient the zeros are only added, which for vectors is quicker than avoiding them.
    return not has_loss or name == "hardsigmoid" or len(operation.result.shape) > 2


def input_gradient(
    tail: Tail, outputs: Sequence[Tensor], seeds: Sequence[Tensor], x: Tensor, has_loss: bool
) -> Tensor:
    """The gradient of Σ seed · output with respect to `x`, with a graph, through what precedes the tail."""
    rules = (rule_for(operation) for operation in tail.head if _gains(operation, tail.is_hooked, has_loss))
    hooks = [rule.node.register_hook(partial(_improve, rule)) for rule in rules if rule is not None]
    try:
        return torch.autograd.grad(outputs, x, seeds, create_graph=True)[0]
    finally:
        for hook in hooks:
            hook.remove()


def skip_untrained(operations: Sequence[Operation]) -> None:
    """Keeps later backward passes out of what precedes the first weight, such as a frozen backbone."""
    for operation in operations[1:]:  # The first only copies the batch.
        if not operation.is_trained:
            operation.edge[0].register_prehook(_nothing)
