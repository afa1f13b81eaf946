"""Doubling the size of a map to a few channels, for which a CPU has only slow kernels.

oneDNN fills vectors of 16 channels, so three waste most of each. With the four pixels of a 2×2 block as
channels, a transposed convolution is an ordinary one of twelve. In bfloat16 that is about twice as fast. In
float32 it gains less, and its backward pass loses that again.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_CHANNELS = 4


def gains(x: Tensor, channels: int) -> bool:
    """Whether `by_blocks` is the faster way to this many channels. An export keeps the usual operations."""
    is_fast_type = x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
    return is_fast_type and channels <= _MOST_CHANNELS and not torch.compiler.is_exporting()


def by_blocks(x: Tensor, weight: Tensor, padding: int = 1) -> Tensor:
    """`conv_transpose2d(x, weight, stride=2, padding=1)` for a 4×4 kernel. With no `padding`, x has it."""
    taps = weight.unflatten(2, (2, 2)).unflatten(4, (2, 2)).flip(2, 4)
    kernel = taps.permute(3, 5, 1, 2, 4, 0).flatten(0, 2).contiguous().permute(0, 3, 1, 2)
    blocks = F.conv2d(x, kernel, padding=padding).permute(0, 2, 3, 1)
    count, down, across, _ = blocks.shape
    pixels = blocks.unflatten(3, (2, -1)).transpose(2, 3).reshape(count, 2 * down, 2 * across, -1)
    return pixels[:, 1:-1, 1:-1].contiguous().permute(0, 3, 1, 2)


def transposed_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """With a 4×4 kernel, stride 2 and padding 1."""
    if gains(x, weight.shape[1]) and (x.dtype == torch.bfloat16 or not x.requires_grad):
        return by_blocks(x, weight)
    return F.conv_transpose2d(x, weight, None, 2, 1)


def bilinear_filter(like: Tensor) -> Tensor:
    taps = like.new_full((4,), 0.25)
    taps[1:3].fill_(0.75)
    return torch.outer(taps, taps)


def bilinear(x: Tensor) -> Tensor:
    if not gains(x, x.shape[1]):
        return F.interpolate(x, scale_factor=2, mode="bilinear")
    if x.dtype == torch.float32:  # Plane by plane is as fast as by blocks, and has the faster backward pass.
        planes = F.interpolate(x.contiguous(), scale_factor=2, mode="bilinear")
        return planes.contiguous(memory_format=torch.channels_last)
    weight = torch.eye(x.shape[1], dtype=x.dtype)[..., None, None] * bilinear_filter(x)
    return by_blocks(F.pad(x, (1, 1, 1, 1), "replicate"), weight, padding=0)
