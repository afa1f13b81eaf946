"""Gradient penalties for any critic."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from relfast import arguments, reference, twice
from relfast.arguments import Logits
from relfast.names import PENALTY_TARGETS
from relfast.ops import graph
from relfast.ops.input_gradient import input_gradient
from relfast.ops.norm_penalty import gradient_norm_penalty


class _ZeroGradients(torch.autograd.Function):
    """Gives zeros to parameters that a penalty may not depend on, such as biases.

    Optimisers and DDP treat a missing gradient differently from a zero one.
    """

    @staticmethod
    def forward(ctx: Any, penalty: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return penalty.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return upstream, *map(torch.zeros_like, ctx.parameters)


def _penalty(
    critic: Callable[..., Logits],
    batch: Tensor,
    target: float,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Tensor:
    x, output = twice.call(critic, batch, args, kwargs)
    logits = arguments.check_critic_output(output)
    if not twice.wants_graph():
        return gradient_norm_penalty(reference.input_gradient(logits, x, create_graph=False), target)
    penalty = gradient_norm_penalty(input_gradient(logits, x), target)
    leaves = [node.variable for node in graph.nodes(*logits) if graph.kind(node) == "AccumulateGrad"]
    # Zeros for the weight matrices would cost time, and the penalty depends on those anyway.
    vectors = [leaf for leaf in leaves if leaf is not x and max(leaf.shape, default=1) == leaf.numel()]
    return _ZeroGradients.apply(penalty, *vectors)


def gradient_penalty(
    critic: Callable[..., Logits],
    real: Tensor,
    fake: Tensor | None = None,
    kind: str = "gp",
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Tensor:
    """A penalty on the critic's gradient at its input, to be weighted (λ, or γ/2) and added to its loss.

    Args:
        critic: Called as `critic(x, *args, **kwargs)`, once for each batch. It returns a tensor,
            or a list with one for each scale. The gradient is that of the sum of all its logits.
        real, fake: Batches of samples of any shape. They are detached. "r1" needs no fakes.
        kind: "gp" is mean (‖g‖ − 1)² between reals and fakes. "r1" is mean ‖g‖² at the reals, and
            "r1r2" adds the same at the fakes.
    """
    penalty = torch.compiler.disable(_penalty) if torch.compiler.is_compiling() else _penalty
    batches = reference.penalised(real, fake, kind)
    penalties = [penalty(critic, batch, PENALTY_TARGETS[kind], args, kwargs or {}) for batch in batches]
    return sum(penalties[1:], penalties[0])
