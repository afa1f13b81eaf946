"""Image files as people save them, made for the tests."""

import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms

from relfast.data import loaders
from relfast.data.opening import open_source
from relfast.data.order import Order
from relfast.data.prepare import prepare
from relfast.system.size import Size

SIZE = Size(32, 24)


def photo(width=160, height=96, seed=0):
    """Smooth, and unlike any turn or mirror image of itself."""
    coarse = np.random.default_rng(seed).integers(20, 236, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def swapping_profile():
    """sRGB with its red and green primaries swapped, under another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))


def write(name, image=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or photo()).save(name, **options)


def png(width, height, depth=8, rows=b"", colour_type=2, **chunks):
    """A PNG by hand: Pillow writes neither 16-bit colour nor a header that lies. Its bytes never vary."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows, 0), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(kind.encode(), data) for kind, data in chunks.items())


def png_of(values, **chunks):
    """From uint8 or uint16 values, H×W or H×W×C."""
    height, width, channels = np.atleast_3d(values).shape
    rows = b"".join(b"\0" + row.astype(values.dtype.newbyteorder(">")).tobytes() for row in values)
    return png(width, height, 8 * values.itemsize, rows, {1: 0, 2: 4, 3: 2, 4: 6}[channels], **chunks)


def tiff_of(values, data=None, **tags):
    """A TIFF by hand, with one short for each tag."""
    height, width, channels = np.atleast_3d(values).shape
    data = data or values.tobytes()
    tags = {
        "ImageWidth": width,
        "ImageLength": height,
        "BitsPerSample": 8 * values.itemsize,
        "PhotometricInterpretation": 1 if channels == 1 else 2,
        "StripOffsets": 8,
        "SamplesPerPixel": channels,
        "StripByteCounts": len(data),
    } | tags
    entries = sorted((ExifTags.Base[name], value) for name, value in tags.items())
    directory = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in entries)
    return (
        struct.pack("<2sHI", b"II", 42, 8 + len(data))
        + data
        + struct.pack("<H", len(tags))
        + directory
        + bytes(4)
    )


def put(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)


def flat(level):
    """A 16 px PNG of one grey."""
    return png_of(np.full((16, 16), level, np.uint8))


def zip_without_flags(name, members, system=3, extras=None):
    """From each member's name, as bytes, to its content. zipfile would flag a name that is not ASCII."""
    stand_ins = {raw: f"{number}".rjust(len(raw), "~") for number, raw in enumerate(members)}
    with zipfile.ZipFile(name, "w") as file:
        for raw, content in members.items():
            member = zipfile.ZipInfo(stand_ins[raw])
            member.create_system, member.extra = system, (extras or {}).get(raw, b"")
            file.writestr(member, content)
    data = Path(name).read_bytes()
    for raw, stand_in in stand_ins.items():
        data = data.replace(stand_in.encode(), raw)
    Path(name).write_bytes(data)


def prepared(name="photos", size=SIZE, channels=3, **options):
    return prepare(open_source(name), size, channels, **options)


def through(loader, name="photos", size=SIZE, channels=3, device="cpu"):
    """Every image in the order of the files' names, as one step of this loader gives it; and the report."""
    images, report = prepared(name, size, channels, keep_pixels=loader != "dali")
    order = Order(0, images.count, 1, images.count)
    feed = loaders.create(loader, images, order, torch.device(device))
    feed.seek(0)
    return feed.next().permute(0, 2, 3, 1).cpu().numpy()[order.rows(0, 1)[0].argsort()].astype(int), report
