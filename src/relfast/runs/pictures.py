"""Grids and animations of images."""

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
_FRAME_MILLISECONDS = 50
_LONGEST_SIDE = {".jpg": 65_500, ".jpeg": 65_500, ".gif": 65_535, ".webp": 16_383}


def _tile(size: Size, captioned: bool) -> Size:
    zoom = math.ceil((_SMALLEST_CAPTIONED if captioned else _SMALLEST_TILE) / max(size))
    return Size(size.width * zoom, size.height * zoom)


def most_tiles(suffix: str, size: Size, columns: int = 0) -> int:
    """How many a file of this kind can hold, with captions and a title."""
    width, height = _tile(size, captioned=True)
    longest = _LONGEST_SIDE.get(suffix.lower(), 2**31)
    rows = longest // (height + _GAP + _LINE) - 1
    return rows * columns or min(rows, longest // (width + _GAP) - 1) ** 2


def grid(images: Tensor, columns: int = 0, captions: Sequence[str] = (), title: str = "") -> Image.Image:
    """uint8 N×C×H×W images, by default in a near-square. Small ones are enlarged without smoothing."""
    width, height = _tile(Size(images.shape[3], images.shape[2]), bool(captions))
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
    for index, pixels in enumerate(as_colour(images.cpu()).permute(0, 2, 3, 1).numpy()):
        left, upper = _GAP + index % columns * across, top + index // columns * down
        sheet.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (left, upper))
        if captions:
            # On a strip of its own, which cuts a long caption off at the tile's edge.
            strip = Image.new("RGB", (width, _LINE), "white")
            ImageDraw.Draw(strip).text((_GAP, 0), captions[index], "black", font)
            sheet.paste(strip, (left, upper + height))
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


def save_animation(path: Path, frames: Sequence[Image.Image], signature: str) -> None:
    first, *others = frames
    save(path, first, signature, save_all=True, append_images=others, duration=_FRAME_MILLISECONDS, loop=0)


def single(image: Tensor) -> Image.Image:
    """One C×H×W image with exactly its own pixels and channels."""
    return from_pixels(image.permute(1, 2, 0).to("cpu", memory_format=torch.contiguous_format).numpy())


def class_caption(names: Sequence[str], label: int) -> str:
    """The font has few scripts, so other names are shown by their number."""
    name = names[label]
    return (
        name
        if name.isascii() and name.isprintable() and not name.isdecimal()
        else f"class {name if name.isdecimal() else label}"
    )
