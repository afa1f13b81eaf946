"""Grids of images, with their captions."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import ExifTags, Image, ImageDraw, ImageFont
from torch import Tensor

from relfast.data.images import as_colour
from relfast.data.resize import from_pixels
from relfast.system.atomic import replacing
from relfast.system.size import Size

_GAP, _SMALLEST_TILE, _SMALLEST_CAPTIONED = 2, 64, 96
_FONT_SIZE, _LINE = 13, 18
_LONGEST_SIDE = {".jpg": 65_500, ".jpeg": 65_500, ".gif": 65_535, ".webp": 16_383}


def scaled(size: Size, scale: float) -> Size:
    return Size(*(max(1, round(side * scale)) for side in size))


def _tile_size(size: Size, captioned: bool, scale: float | None) -> Size:
    smallest = _SMALLEST_CAPTIONED if captioned else _SMALLEST_TILE
    return scaled(size, scale or math.ceil(smallest / max(size)))


def tile(image: Tensor, scale: float | None = None, captioned: bool = False) -> Image.Image:
    """One uint8 C×H×W image in colour. A small one keeps its pixels square, and a larger one is smoothed."""
    picture = single(as_colour(image[None])[0])
    size = Size(*picture.size)
    is_sharp = scale is None or (max(size) < _SMALLEST_TILE and scale % 1 == 0)
    resampling = Image.Resampling.NEAREST if is_sharp else Image.Resampling.LANCZOS
    return picture.resize(_tile_size(size, captioned, scale), resampling)


def most_tiles(suffix: str, size: Size, columns: int = 0, scale: float | None = None) -> int:
    """How many a file of this kind can hold, with captions and a title."""
    width, height = _tile_size(size, True, scale)
    longest = _LONGEST_SIDE.get(suffix.lower(), 2**31)
    rows = longest // (height + _GAP + _LINE) - 1
    return rows * columns or min(rows, longest // (width + _GAP) - 1) ** 2


def grid(
    images: Tensor,
    columns: int = 0,
    captions: Sequence[str] = (),
    title: str = "",
    scale: float | None = None,
) -> Image.Image:
    """uint8 N×C×H×W images, by default in a near-square. Without a `scale`, small ones are enlarged."""
    width, height = _tile_size(Size(images.shape[3], images.shape[2]), bool(captions), scale)
    columns = columns or math.ceil(math.sqrt(len(images)))
    across, down = width + _GAP, height + _GAP + _LINE * bool(captions)
    font = ImageFont.load_default(_FONT_SIZE)
    top = _GAP + (_LINE * len(title.splitlines()) + _GAP if title else 0)
    widest = max(
        [columns * across + _GAP, *(int(font.getlength(line)) + 4 * _GAP for line in title.splitlines())]
    )
    sheet = Image.new("RGB", (widest, top + math.ceil(len(images) / columns) * down), "white")
    pen = ImageDraw.Draw(sheet)
    for number, line in enumerate(title.splitlines()):
        pen.text((2 * _GAP, _GAP + number * _LINE), line, "black", font)
    for index, image in enumerate(images.cpu()):
        left, upper = _GAP + index % columns * across, top + index // columns * down
        sheet.paste(tile(image, scale, bool(captions)), (left, upper))
        if captions:
            # On a strip of its own, which cuts a long caption off at the tile's edge.
            strip = Image.new("RGB", (width, _LINE), "white")
            ImageDraw.Draw(strip).text((_GAP, 0), captions[index], "black", font)
            sheet.paste(strip, (left, upper + height))
    return sheet


def headed(picture: Image.Image, text: str) -> Image.Image:
    """With a line above it that can be read when the whole is shrunk to a screen."""
    height = 2 * max(_LINE // 2, picture.width // 60)
    sheet = Image.new("RGB", (picture.width, height + picture.height), "white")
    font = ImageFont.load_default(height * _FONT_SIZE // _LINE)
    ImageDraw.Draw(sheet).text((2 * _GAP, height // 2), text, "black", font, anchor="lm")
    sheet.paste(picture, (0, height))
    return sheet


def save(path: Path, picture: Image.Image, signature: str = "", **options: Any) -> None:
    if signature:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = signature
        options |= {"comment": signature} if path.suffix.lower() == ".gif" else {"exif": exif}
    with replacing(path) as file:
        picture.save(
            file, Image.registered_extensions()[path.suffix.lower()], compress_level=1, quality=95, **options
        )


def single(image: Tensor) -> Image.Image:
    """One C×H×W image with exactly its own pixels and channels."""
    return from_pixels(image.permute(1, 2, 0).to("cpu", memory_format=torch.contiguous_format).numpy())


def can_show(text: str) -> bool:
    """The font has few scripts."""
    return text.isascii() and text.isprintable()


def class_caption(names: Sequence[str], label: int) -> str:
    name = names[label]
    if name.isdecimal():
        return f"class {name}"
    return name if can_show(name) else f"class {label}"
