"""The gradient of any critic at its input, made cheap to differentiate.

Autograd's own second derivatives waste most of their time in three places. Gates send tensors of
zeros back through the whole network; convolutions find their weight gradient as a dilated
convolution with batch and channels swapped; and batch norm takes dozens of passes over its input.
Each is replaced here by its closed form, one operation at a time. Every other operation keeps
autograd's derivative, so there is no critic for which the result is wrong.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relfast.ops import graph
from relfast.ops.graph import Node, aten
from relfast.ops.higher_order import differentiable_gradients


class _Rederived(torch.autograd.Function):
    """A value that autograd has computed from `inputs`, with `derivative` as its backward pass.

    The value comes in a list, which hides its own graph. The last input is one that `derivative`
    does not read, so its memory can go.
    """

    @staticmethod
    def forward(ctx: Any, derivative: Callable[..., Any], value: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.derivative = derivative
        ctx.save_for_backward(*inputs[:-1])
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.derivative(tangent, *ctx.saved_tensors)


def _convolution(node: Node, value: Tensor, delta: Tensor) -> Tensor:
    convolution = graph.Convolution(node)

    def derivative(t: Tensor, delta: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
        return (
            convolution.apply(t, weight) if delta.requires_grad else None,
            convolution.weight_gradient(t, weight, delta) if weight.requires_grad else None,
            None,
        )

    return _Rederived.apply(derivative, [value], delta, node._saved_weight, None)


def _gate(node: Node, value: Tensor, delta: Tensor) -> Tensor:
    # Only the sign of the saved tensor counts, and a gate is its own transpose.
    signs = (node._saved_self if hasattr(node, "_saved_self") else node._saved_result).detach()
    slope = getattr(node, "_saved_negative_slope", 0.0)

    def derivative(t: Tensor, signs: Tensor) -> tuple[None, Tensor]:
        return None, aten.leaky_relu_backward(t, signs, slope, False)

    return _Rederived.apply(derivative, [value], signs, delta)


def _batch_norm(node: Node, value: Tensor, delta: Tensor) -> Tensor:
    if not node._saved_training:
        return value
    # cuDNN's node also saves the mean and the inverse standard deviation, in this order.
    mean, inverse_std = node._saved_result1, node._saved_result2
    eps = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon

    def backward(u: Tensor, z: Tensor, scale: Tensor | None, wanted: tuple[bool, bool, bool]) -> Any:
        if scale is None:  # CUDA's kernels shape the scale's and the bias's gradients after the scale.
            scale = torch.ones_like(mean)
        return aten.native_batch_norm_backward(u, z, scale, None, None, mean, inverse_std, True, eps, wanted)

    def derivative(t: Tensor, delta: Tensor, z: Tensor, scale: Tensor | None, value: Tensor) -> Any:
        if torch.is_grad_enabled():
            first = lambda u, z, scale: backward(u, z, scale, (True, False, False))[0]  # noqa: E731
            return *differentiable_gradients(first, (delta, z, scale), t), None, None
        # With x the normalised input, the Jacobian P u = (u − mean u − x mean(u x)) / σ is symmetric.
        # What follows is the gradient of S = scale Σ δ·P t, for each channel.
        count = z.numel() // z.shape[1]
        tangent, t_x, t_sum = backward(t, z, scale, (True, True, True))
        _, delta_x, delta_sum = backward(delta, z, scale, (False, True, True))
        delta_t = (delta * t).sum([0, *range(2, z.ndim)], dtype=mean.dtype)
        of_scale = (delta_t - (delta_sum * t_sum + delta_x * t_x) / count) * inverse_std
        total = of_scale if scale is None else of_scale * scale
        factors = torch.stack([total * inverse_std, t_x, delta_x]) * (inverse_std / -count)
        channels = (-1, *[1] * (z.ndim - 2))
        on_z, on_value, on_tangent = factors.to(z.dtype).view(3, *channels)
        of_z = (z - mean.to(z.dtype).view(channels)).mul_(on_z)
        of_z.addcmul_(value, on_value).addcmul_(tangent, on_tangent)
        return tangent, of_z, None if scale is None else of_scale, None, None

    inputs = (delta, node._saved_input, node._saved_weight, value.detach(), None)
    return _Rederived.apply(derivative, [value], *inputs)


def _flat(node: Node, value: Tensor, delta: Tensor) -> Tensor:
    """An operation with no curvature: its second derivative is kept, less the zeros that it sends back."""
    if value.grad_fn is not None and graph.kind(value.grad_fn).endswith("BackwardBackward0"):
        value.grad_fn.register_hook(lambda gradients, _: (gradients[0], *[None] * (len(gradients) - 1)))
    return value


_RULES = {
    "ConvolutionBackward0": _convolution,
    **dict.fromkeys(["ReluBackward0", "LeakyReluBackward0", "LeakyReluBackward1"], _gate),
    **dict.fromkeys(["NativeBatchNormBackward0", "CudnnBatchNormBackward0"], _batch_norm),
    **dict.fromkeys(
        [
            "AvgPool2DBackward0",
            "AvgPool3DBackward0",
            "AdaptiveAvgPool2DBackward0",
            "MaxPool2DWithIndicesBackward0",
            "ReflectionPad1DBackward0",
            "ReflectionPad2DBackward0",
            "ReplicationPad1DBackward0",
            "ReplicationPad2DBackward0",
        ],
        _flat,
    ),
}


def _is_checkpointed(node: Node) -> bool:
    """Activation checkpointing lets a saved tensor be read only once, and autograd has read it."""
    saved = (getattr(node, f"_raw_saved_{name}", None) for name in ("input", "self", "result"))
    return any(tensor is not None and tensor.unpack_hook is not None for tensor in saved)


def _apply_rule(node: Node, results: tuple[Any, ...], deltas: tuple[Any, ...]) -> tuple[Any, ...]:
    if results[0] is None:
        return results
    return _RULES[graph.kind(node)](node, results[0], deltas[0]), *results[1:]


def input_gradient(logits: list[Tensor], x: Tensor) -> Tensor:
    """The gradient of the sum of `logits` with respect to `x`, with a graph."""
    hooks = [
        node.register_hook(partial(_apply_rule, node))
        for node in graph.nodes(*logits)
        if graph.kind(node) in _RULES and not _is_checkpointed(node)
    ]
    try:
        return torch.autograd.grad(logits, x, [torch.ones_like(s) for s in logits], create_graph=True)[0]
    finally:
        for hook in hooks:
            hook.remove()
