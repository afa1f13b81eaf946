"""Image files as people save them, made for the tests."""

import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

from relfast.data import loaders
from relfast.data.order import Order
from relfast.data.prepare import prepare
from relfast.data.sources import open_source
from relfast.settings import Size

SIZE = Size(32, 24)


def photo(width=160, height=96, seed=0):
    """Smooth, and unlike any turn or mirror image of itself."""
    coarse = np.random.default_rng(seed).integers(20, 236, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def write(name, image=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or photo()).save(name, **options)


def png(width, height, depth=8, rows=b""):
    """A colour PNG by hand: Pillow writes neither 16-bit colour nor a header that lies."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def prepared(name="photos", size=SIZE, channels=3, **options):
    return prepare(open_source(name), size, channels, **options)


def through(loader, name="photos", size=SIZE, channels=3, device="cpu"):
    """Every image in the order of the files' names, as one step of this loader gives it; and the report."""
    images, report = prepared(name, size, channels, keep_pixels=loader != "dali")
    order = Order(0, images.count, 1, images.count)
    feed = loaders.create(loader, images, order, torch.device(device))
    feed.seek(0)
    return feed.next().permute(0, 2, 3, 1).cpu().numpy()[order.rows(0, 1)[0].argsort()].astype(int), report
