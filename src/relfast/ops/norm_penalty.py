"""The fused gradient-norm penalty."""

from typing import Any

import torch
from torch import Tensor

from relfast import arguments, reference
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
    if not gradients.is_contiguous():
        # The order within a sample does not matter, so channels-last needs no copy.
        last = gradients.movedim(1, -1) if gradients.ndim > 2 else gradients
        gradients = last if last.is_contiguous() else gradients.contiguous()
    return _FusedPenalty.apply(gradients, float(target))
