"""Grids of images."""

import math
from pathlib import Path

from PIL import Image
from torch import Tensor

from relfast.runs.files import replacing

_GAP, _SMALLEST_TILE = 2, 64


def grid(images: Tensor) -> Image.Image:
    """uint8 N×C×H×W images in a near-square. Small ones are enlarged by a whole factor, unsmoothed."""
    zoom = math.ceil(_SMALLEST_TILE / max(images.shape[2:]))
    height, width = (side * zoom for side in images.shape[2:])
    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP), "white")
    for index, pixels in enumerate(images.cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()):
        row, column = divmod(index, columns)
        tile = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(tile, (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP)))
    return sheet


def save_grid(path: Path, images: Tensor) -> None:
    with replacing(path) as file:
        grid(images).save(
            file, Image.registered_extensions()[path.suffix.lower()], compress_level=1, quality=95
        )
