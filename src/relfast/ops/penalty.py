"""Gradient penalties for any critic: with the loss, or alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from relfast.losses import arguments, penalties, twice
from relfast.losses.arguments import Logits
from relfast.losses.critic_update import Implementation
from relfast.losses.names import PENALTIES
from relfast.ops.graph import Graph
from relfast.ops.input_gradients import start_differentiating
from relfast.ops.losses import discriminator_loss
from relfast.ops.norm_penalty import gradient_norm_penalty

critic_loss = Implementation(discriminator_loss, gradient_norm_penalty, start_differentiating).critic_loss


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


@twice.outside_compiler
def _penalty(
    critic: Callable[..., Logits],
    batches: list[Tensor],
    target: float,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
) -> Tensor:
    differentiate, passes = start_differentiating(), []
    for batch in batches:
        x, output = twice.call(critic, batch, args, kwargs)
        passes.append(twice.Pass(x, arguments.check_penalised_output(output)))
    wants_graph = twice.wants_graph()
    found = (
        differentiate(passes, False, False) if wants_graph else twice.by_autograd(passes, create_graph=False)
    )
    terms = [gradient_norm_penalty(gradient, target) for gradient in found.gradients]
    penalty = sum(terms[1:], terms[0])
    if not wants_graph:
        return penalty
    # Zeros for the weight matrices would cost time, and the penalty depends on those anyway.
    leaves = {id(leaf): leaf for x, logits in passes for leaf in Graph(logits, x).leaves}.values()
    return _ZeroGradients.apply(penalty, *(x for x in leaves if max(x.shape, default=1) == x.numel()))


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
        kind: "gp" is mean (‖g‖ − 1)² between reals and fakes. "r1" is mean ‖g‖² at the reals,
            "r2" the same at the fakes, and "r1r2" their sum.
    """
    return _penalty(critic, penalties.penalised(real, fake, kind), PENALTIES[kind].target, args, kwargs)
