"""Gives a CPU's float32 convolutions to faster kernels, where there are any.

It works below autograd, so any network gains in every pass, and the graph stays as the closed form reads it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from relfast.ops import doubling, winograd

_FORWARD, _BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def _stride(x: Tensor, strides: Sequence[int], *settings: Any) -> int | None:
    """Of a channels-last convolution that keeps, halves or doubles the size, if its kernel is 2 more."""
    padding, dilation, transposed, output_padding, groups = settings
    if x.dtype != torch.float32 or not x.is_cpu or not x.is_contiguous(memory_format=torch.channels_last):
        return None
    is_plain = {*padding, *dilation, groups} == {1} and not any(output_padding) and len(set(strides)) == 1
    divides = transposed or not any(side % strides[0] for side in x.shape[2:])
    return strides[0] if is_plain and divides and x.numel() else None


def _gains(x: Tensor, weight: Tensor, stride: int, transposed: bool) -> bool:
    smaller = x.shape if transposed else (*x.shape[:2], *(side // stride for side in x.shape[2:]))
    return winograd.suits(weight, stride) and winograd.gains(smaller)


def _doubles_to_few(x: Tensor, weight: Tensor, stride: int) -> bool:
    return (stride, *weight.shape[2:]) == (2, 4, 4) and doubling.gains(x, weight.shape[1])


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, transposed = _stride(x, *settings), settings[3]
    if stride and _gains(x, weight, stride, transposed):
        return (winograd.transposed_convolution if transposed else winograd.convolution)(
            x, weight, bias, stride
        )
    if stride and transposed and bias is None and _doubles_to_few(x, weight, stride):
        return doubling.by_blocks(x, weight)
    return _FORWARD(x, weight, bias, *settings)


def _backward(
    delta: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> Sequence[Tensor | None]:
    *settings, (of_input, of_weight, of_bias) = rest
    stride, transposed = _stride(x, *settings), settings[3]
    if stride and _gains(x, weight, stride, transposed):
        back = winograd.convolution if transposed else winograd.transposed_convolution
        return (
            back(delta, weight, None, stride) if of_input else None,
            winograd.weight_gradient(*((x, delta) if transposed else (delta, x)), stride)
            if of_weight
            else None,
            delta.sum((0, 2, 3)) if of_bias else None,
        )
    if stride and not transposed and of_input and _doubles_to_few(x, weight, stride):
        others = [None, None]
        if of_weight or of_bias:
            _, *others = _BACKWARD(delta, x, weight, bias_shape, *settings, (False, of_weight, of_bias))
        return doubling.by_blocks(delta, weight), *others
    return _BACKWARD(delta, x, weight, bias_shape, *rest)


class Faster(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _FORWARD:
            return _forward(*args)
        if op is _BACKWARD:
            return _backward(*args)
        return op(*args, **(kwargs or {}))


def adapted[**P, R](function: Callable[P, R], weights: Iterable[Tensor]) -> Callable[P, R]:
    """`function` with the faster kernels, if any of its weights suits them. Looking costs every operation."""

    def faster(*args: P.args, **kwargs: P.kwargs) -> R:
        if not winograd.available():  # The self-check may have left the kernels out.
            return function(*args, **kwargs)
        with Faster():
            return function(*args, **kwargs)

    return (
        faster if any(winograd.suits(weight, stride) for weight in weights for stride in (1, 2)) else function
    )
