"""Winograd's convolutions in float32, which a CPU's library lacks. csrc/winograd.h has the maths.

They are for a 3×3 kernel of stride 1 and a 4×4 one of stride 2, both with a padding of 1. Torch's own
convolutions are their reference.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from relfast.ops import extension

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_WIDE = _CAPABILITY == "AVX512"
_TILE, _BLOCK = 4, 32  # A tile's side, and the channels that the kernels take at once.
# With fewer tiles the weight's transform is not repaid, and emptier ones waste what was saved.
_FEWEST_TILES, _LEAST_FILL = 8, 0.6


@functools.cache
def _is_built_for_this_cpu() -> bool:
    return _CAPABILITY in ("AVX2", "AVX512") and extension.build_facts().get("C++ compiler", "").startswith(
        "GNU"
    )


def available() -> bool:
    return _is_built_for_this_cpu() and extension.available("cpu")


def suits(weight: Tensor, stride: int) -> bool:
    if weight.shape[2:] != (stride + 2, stride + 2) or stride > 2:
        return False
    outputs, inputs = weight.shape[:2]
    return outputs % _BLOCK == 0 and inputs * stride % _BLOCK == 0


def gains(result: Sequence[int]) -> bool:
    """For a convolution whose result has this shape."""
    images, _, height, width = result
    tiles = math.ceil(height / _TILE) * math.ceil(width / _TILE)
    return images * tiles >= _FEWEST_TILES and height * width >= _LEAST_FILL * tiles * _TILE**2


def _last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    bias = bias if bias is None else bias.contiguous()
    return _first(extension.winograd(_last(x), _last(weight), bias, stride, _WIDE))


def transposed_convolution(y: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    bias = bias if bias is None else bias.contiguous()
    return _first(extension.winograd_transposed(_last(y), _last(weight), bias, stride, _WIDE))


def weight_gradient(y: Tensor, x: Tensor, stride: int) -> Tensor:
    """`y` is the gradient at the convolution's result."""
    return _first(extension.winograd_weight_gradient(_last(y), _last(x), stride, _WIDE))
