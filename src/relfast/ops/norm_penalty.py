"""The fused gradient-norm penalty."""

from typing import Any

import torch
from torch import Tensor

from relfast import reference
from relfast.losses import arguments
from relfast.ops import extension
from relfast.ops.higher_order import differentiable_gradients


class _FusedPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, target: float) -> Tensor:
        penalty, norms = extension.norm_penalty(values, target)
        ctx.save_for_backward(norms, values)
        ctx.target = target
        return penalty

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None]:
        norms, values = ctx.saved_tensors
        if torch.is_grad_enabled():
            (gradient,) = differentiable_gradients(
                lambda g: reference.gradient_norm_penalty(g, ctx.target), [values], upstream
            )
            return gradient, None
        return extension.norm_penalty_backward(upstream, norms, values, ctx.target), None


def gradient_norm_penalty(gradients: Tensor, target: float = 1.0, *, per_sample: bool = False) -> Tensor:
    """mean (‖g‖ − target)² over the first dimension, with the norm over all the others.

    `per_sample` leaves out the mean.
    """
    arguments.check_gradients(gradients)
    if per_sample or not extension.available(gradients.device.type):
        return reference.gradient_norm_penalty(gradients, target, per_sample=per_sample)
    return _FusedPenalty.apply(_dense(gradients)[0], float(target))


def _dense(gradients: Tensor) -> tuple[Tensor, bool]:
    """The gradients as a contiguous tensor, and whether their channels were moved last for that."""
    # The order within a sample does not matter, so channels-last needs no copy.
    if (
        gradients.ndim > 2
        and not gradients.is_contiguous()
        and (last := gradients.movedim(1, -1)).is_contiguous()
    ):
        return last, True
    return gradients.contiguous(), False


def penalty_and_gradient(gradients: Tensor, target: float, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With no graph: the penalty, each sample's norm, and the gradient of the penalty times `scale`."""
    gradients = gradients.detach()
    if not extension.available(gradients.device.type):
        norms = torch.linalg.vector_norm(arguments.widen(gradients).reshape(len(gradients), -1), dim=1)
        with torch.enable_grad():
            penalty = reference.gradient_norm_penalty(gradients.requires_grad_(), target)
        return penalty.detach(), norms, torch.autograd.grad(penalty, gradients, scale)[0]
    values, moved = _dense(gradients)
    penalty, norms = extension.norm_penalty(values, target)
    found = extension.norm_penalty_backward(scale.to(norms.dtype), norms, values, target)
    return penalty, norms, found.movedim(-1, 1) if moved else found
