"""Gives a CPU's float32 convolutions to faster kernels, where there are any.

They take the place of torch's own in its dispatcher, for one thread at a time. So any network gains in every
pass, compiled or not, and autograd's graph stays as the closed form reads it. A dispatch mode would do the
same, but it sees every operation, which costs a sixth of a step.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from relfast.ops import doubling, winograd

_thread, _registering = threading.local(), threading.Lock()


def _stride(x: Tensor, strides: Sequence[int], *settings: Any) -> int | None:
    """Of a plain, channels-last float32 convolution with a padding of 1. Any other has none."""
    padding, dilation, transposed, output_padding, groups = settings
    if x.dtype != torch.float32 or not x.is_contiguous(memory_format=torch.channels_last):
        return None
    is_plain = {*padding, *dilation, groups} == {1} and not any(output_padding) and len(set(strides)) == 1
    divides = transposed or not any(side % strides[0] for side in x.shape[2:])
    return strides[0] if is_plain and divides and x.numel() else None


def _gains(x: Tensor, weight: Tensor, stride: int, transposed: bool) -> bool:
    smaller = x.shape if transposed else (*x.shape[:2], *(side // stride for side in x.shape[2:]))
    return winograd.suits(weight, stride) and winograd.gains(smaller)


def _doubles_to_few(x: Tensor, weight: Tensor, stride: int) -> bool:
    return (stride, *weight.shape[2:]) == (2, 4, 4) and doubling.gains(x, weight.shape[1])


def _forward(
    usual: Callable[..., Any], x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Tensor:
    stride, transposed = _stride(x, *settings), settings[3]
    # Torch has the clearer error for a weight that does not fit.
    if stride and weight.ndim == 4 and weight.dtype == x.dtype and weight.shape[not transposed] == x.shape[1]:
        if _gains(x, weight, stride, transposed):
            convolve = winograd.transposed_convolution if transposed else winograd.convolution
            return convolve(x, weight, bias, stride)
        if transposed and bias is None and _doubles_to_few(x, weight, stride):
            return doubling.by_blocks(x, weight)
    return usual(x, weight, bias, *settings)


def _backward(
    usual: Callable[..., Any], delta: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> Sequence[Tensor | None]:
    *settings, (of_input, of_weight, of_bias) = rest
    stride, transposed = _stride(x, *settings), settings[3]
    if stride and _gains(x, weight, stride, transposed):
        back = winograd.convolution if transposed else winograd.transposed_convolution
        smaller, larger = (x, delta) if transposed else (delta, x)
        return (
            back(delta, weight, None, stride) if of_input else None,
            winograd.weight_gradient(smaller, larger, stride) if of_weight else None,
            delta.sum((0, 2, 3)) if of_bias else None,
        )
    if stride and not transposed and of_input and _doubles_to_few(x, weight, stride):
        others = [None, None]
        if of_weight or of_bias:
            _, *others = usual(delta, x, weight, bias_shape, *settings, (False, of_weight, of_bias))
        return doubling.by_blocks(delta, weight), *others
    return usual(delta, x, weight, bias_shape, *rest)


def _kernel(ours: Callable[..., Any], torchs: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any) -> Any:
        if getattr(_thread, "is_faster", False):
            return ours(functools.partial(torchs.call_boxed, keys), *args)
        return torchs.call_boxed(keys, *args)

    return kernel


@functools.cache
def _library() -> torch.library.Library:
    """It is never taken back, as another thread might be inside one of its kernels."""
    library = torch.library.Library("aten", "IMPL")
    for name, ours in (("convolution", _forward), ("convolution_backward", _backward)):
        torchs = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, _kernel(ours, torchs), "CPU", with_keyset=True)
    return library


@contextlib.contextmanager
def faster() -> Iterator[None]:
    before, _thread.is_faster = getattr(_thread, "is_faster", False), winograd.available()
    try:
        if _thread.is_faster:
            with _registering:
                _library()
        yield
    finally:
        _thread.is_faster = before
