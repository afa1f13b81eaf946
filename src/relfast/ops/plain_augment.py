"""Differentiable augmentation in plain PyTorch, with the ranges of DiffAugment (Zhao et al., 2020).

Reals and fakes get the same kinds, so the generator does not learn them.
"""

import torch
from torch import Tensor

from relfast.system.errors import unknown

KINDS = ("colour", "translation", "cutout")
UNIFORMS = 7  # Uniform numbers that one image takes.


def kinds(setting: str) -> tuple[str, ...]:
    names = {"none": (), "all": KINDS}.get(setting, tuple(setting.split(",")))
    for name in names:
        if name not in KINDS:
            raise unknown("augmentation", name, KINDS)
    return names


def _recoloured(x: Tensor, uniforms: Tensor) -> Tensor:
    brightness, saturation, contrast = uniforms.T[..., None, None, None]
    saturation, contrast = 2 * saturation, contrast + 0.5
    grey = x.mean(1, keepdim=True)
    # The three changes in one pass: none of them but brightness moves the image's mean.
    offset = (1 - contrast) * grey.mean((2, 3), keepdim=True) + (brightness - 0.5)
    return torch.addcmul(torch.addcmul(offset, grey, contrast * (1 - saturation)), x, contrast * saturation)


def extents(length: int, chosen: tuple[str, ...]) -> tuple[int, int]:
    """How far an image may move along a side of this length, and the length of its hole."""
    return round(length / 8) * ("translation" in chosen), round(length / 2) * ("cutout" in chosen)


def _axis(length: int, uniforms: Tensor, chosen: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """For each image and position: where it is read from, whether that is inside, and whether it is cut."""
    positions = torch.arange(length, device=uniforms.device)
    reach, hole = extents(length, chosen)
    source = positions + ((uniforms[:, :1] * (2 * reach + 1)).long() - reach)
    into_hole = positions - ((uniforms[:, 1:] * (length + 1)).long() - hole // 2)
    clamped = source.clamp(0, length - 1)
    return clamped, clamped == source, (into_hole >= 0) & (into_hole < hole)


def augment(x: Tensor, uniforms: Tensor, chosen: tuple[str, ...]) -> Tensor:
    """`x` is N×C×H×W, channels-last, and `uniforms` is N×UNIFORMS."""
    if "colour" in chosen:
        x = _recoloured(x, uniforms[:, :3].to(x.dtype))
    if not {"translation", "cutout"} & set(chosen):
        return x
    count, channels, height, width = x.shape
    rows, rows_inside, rows_cut = (t[:, :, None] for t in _axis(height, uniforms[:, 3:5], chosen))
    columns, columns_inside, columns_cut = (t[:, None] for t in _axis(width, uniforms[:, 5:], chosen))
    pixels = x.permute(0, 2, 3, 1)
    if "translation" in chosen:
        sources = (rows * width + columns).view(count, -1, 1).expand(-1, -1, channels)
        pixels = pixels.flatten(1, 2).gather(1, sources).view(pixels.shape)
    kept = rows_inside & columns_inside & ~(rows_cut & columns_cut)
    return (pixels * kept[..., None]).permute(0, 3, 1, 2)


def scaled(images: Tensor, dtype: torch.dtype) -> Tensor:
    """uint8 in [−1, 1]. Other images are there already."""
    if images.dtype != torch.uint8:
        return images
    return images.to(torch.promote_types(dtype, torch.float32)).div_(127.5).sub_(1).to(dtype)


def augmented(
    images: Tensor,
    uniforms: Tensor,
    kinds: tuple[str, ...],
    dtype: torch.dtype,
    first: int = 0,
    flips: bool = False,
) -> Tensor:
    """Images of uint8 or of `dtype`, as `dtype`. Each takes its row of `uniforms` from column `first` on.

    `flips` is only for uint8. It mirrors the images whose last uniform is below a half.
    """
    if flips:
        images = torch.where(uniforms[:, -1, None, None, None] < 0.5, images.flip(3), images)
    return augment(scaled(images, dtype), uniforms[:, first : first + UNIFORMS], kinds)
