"""Augmentation in one pass over the images, and one for its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from relfast.ops import extension, plain_augment


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pixels: Tensor, uniforms: Tensor, dtype: torch.dtype, *settings: int) -> Tensor:
        ctx.save_for_backward(uniforms)
        ctx.settings = settings
        return extension.augment(pixels, uniforms, dtype, False, *settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = extension.augment(
            gradient.contiguous(), *ctx.saved_tensors, gradient.dtype, True, *ctx.settings
        )
        return found, None, None, *[None] * len(ctx.settings)


def augmented(
    images: Tensor,
    uniforms: Tensor,
    kinds: tuple[str, ...],
    dtype: torch.dtype,
    first: int = 0,
    flips: bool = False,
) -> Tensor:
    """As `plain_augment.augmented`."""
    if not extension.available(images.device.type) or not (kinds or flips):
        return plain_augment.augmented(images, uniforms, kinds, dtype, first, flips)
    extents = [extent for side in images.shape[2:] for extent in plain_augment.extents(side, kinds)]
    pixels, settings = images.permute(0, 2, 3, 1).contiguous(), (first, flips, "colour" in kinds, *extents)
    return _Fused.apply(pixels, uniforms.float().contiguous(), dtype, *settings).permute(0, 3, 1, 2)
