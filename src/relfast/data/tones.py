"""What a file's values stand for: which one is white, and the curve from black to it."""

import functools
import io
import re
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin

from relfast.data import heic, png
from relfast.data.resize import eight_bit, from_pixels
from relfast.data.source import WHITE_16, Peak

_SRGB_GAMMA, _GAMMA_TOLERANCE = 1 / 2.2, 0.05  # libpng too leaves a smaller difference alone.
_WHITE_IS_ZERO, _SIGNED, _PLANAR = 0, 2, 2  # Values of TIFF's tags.
_WIDE_COLOUR = re.compile(r"(R|G|B|A|RGB|RGBA|RGBX|LA);16[BLN]")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
_SRGB_CODES = b"\x01\x0d"  # In a cICP chunk: its primaries and its curve.


_Curve = tuple[float, ...]  # sRGB's levels at even steps from a file's zero to its largest value.
_STRAIGHT: _Curve = (0, 255)


class Toned(NamedTuple):
    image: Image.Image
    peak: Peak | None = None
    notes: tuple[str, ...] = ()


def _raw_mode(image: Image.Image) -> str:
    """How the file lays out a pixel. It is known only until the image is loaded."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    first = arguments[0] if isinstance(arguments, tuple) else arguments
    return first if isinstance(first, str) else ""


def is_stored_as_grey(image: Image.Image) -> bool:
    # Pillow opens 16-bit grey with alpha as RGBA.
    return Image.getmodebase(image.mode) == "L" or _raw_mode(image) == "LA;16B"


def _tag(image: Image.Image, number: int) -> int | None:
    value = image.tag_v2.get(number) if isinstance(image, TiffImagePlugin.TiffImageFile) else None
    return max(value) if isinstance(value, tuple) else value


def _read_as(data: bytes, image: Image.Image, mode: str | None = None) -> np.ndarray:
    """The file decoded again with another raw mode: by default, the one that gives each value's low byte."""
    again = Image.open(io.BytesIO(data), formats=[str(image.format)])
    for number, tile in enumerate(again.tile):
        first, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        other = mode or str(first)[:-1] + _OTHER_BYTE[str(first)[-1]]
        again.tile[number] = tile._replace(args=(other, *rest) if rest else other)
    return np.asarray(again)


def _wide_values(image: Image.Image, data: bytes) -> tuple[np.ndarray, int | None] | None:
    """H×W×C values of more than 8 bits, and their white if the file leaves no doubt of it."""
    mode = _raw_mode(image)
    if image.format == "PPM" and image.mode in ("I", "RGB"):
        tile = image.tile[0]  # type: ignore[attr-defined]
        top = tile.args[1] if tile.codec_name != "raw" else WHITE_16 if image.mode == "I" else 255
        if top > 255 and tile.codec_name != "ppm_plain":
            shape = image.height, image.width, len(image.getbands())
            if len(data) - tile.offset < 2 * np.prod(shape):
                raise ValueError("image file is truncated")
            return np.ndarray(shape, ">u2", data, tile.offset), top if top < WHITE_16 else None
        if image.mode == "I":  # Pillow scales these to 16 bits.
            return np.asarray(image)[..., None], WHITE_16 if top < WHITE_16 else None
    elif image.mode.startswith("I;16"):
        white = None
        if _tag(image, ExifTags.Base.BitsPerSample) == 12:
            white = 4095
        elif image.format == "JPEG2000" and _jpeg2000_bits(data) != 16:
            white = WHITE_16  # Pillow shifts these up.
        elif image.format == heic.FORMAT:
            white = WHITE_16  # So does pillow-heif.
        return np.asarray(image)[..., None], white
    elif mode == "LA;16B":
        return _read_as(data, image, "RGBA").view(">u2"), None
    elif image.mode in ("RGB", "RGBA") and _WIDE_COLOUR.fullmatch(mode):
        # Pillow keeps the high byte alone, which is four bits of a 12-bit value.
        high = np.asarray(image).astype(np.uint16)
        if high[..., :3].max() << 8 >= 2**14 and not {"gamma", "transparency"} & image.info.keys():
            return high * np.uint16(257), None  # This set has all 16 bits, and the high ones will do.
        return high << 8 | _read_as(data, image), None
    return None


def _jpeg2000_bits(data: bytes) -> int:
    """The first component's precision, from the SIZ marker."""
    return (data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


def _peak(image: Image.Image, chunks: dict[bytes, bytes], colour: np.ndarray) -> Peak:
    """The tags that give a depth are often written without care, so they can raise white but not clip."""
    largest = int(colour.max(initial=0))
    stated = _tag(image, ExifTags.Base.MaxSampleValue) or 0
    bits = max(chunks.get(b"sBIT", b"")[: colour.shape[-1]], default=16)
    if 8 <= bits < 16:
        # The standard has such values scaled up, with zeros or their own high bits below. Not all writers do.
        if ((colour & 2 ** (16 - bits) - 1) <= (colour >> bits) + 1).all():
            return Peak(max(largest, 2**bits - 1), is_scaled=True)
        stated = 2**bits - 1
    return Peak(max(largest, stated) if stated < WHITE_16 else largest)


@functools.lru_cache(16)
def _grey_profile_curve(profile: bytes) -> _Curve | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "L", "RGB", flags=ImageCms.Flags.NOOPTIMIZE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    curve = np.asarray(transform.apply(ramp))[0, :, 1].astype(float)
    return tuple(curve.tolist()) if np.abs(curve - np.arange(256)).max() > 1 else None


@functools.lru_cache(16)
def _gamma_curve(gamma: float) -> _Curve:
    light = np.linspace(0, 1, 16 * 255 + 1) ** (1 / gamma)
    shares = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return tuple((255 * shares).tolist())


def _curve(image: Image.Image) -> tuple[_Curve, str] | None:
    """The file's curve and the tag that gives it, unless it is sRGB's. `fit` applies colour profiles."""
    if isinstance(profile := image.info.get("icc_profile"), bytes):
        curve = _grey_profile_curve(profile) if is_stored_as_grey(image) else None
        return (curve, "a grey colour profile") if curve else None
    gamma = image.info.get("gamma")
    if not isinstance(gamma, float) or not gamma or "srgb" in image.info:
        return None
    if abs(gamma / _SRGB_GAMMA - 1) < _GAMMA_TOLERANCE:
        return None
    return _gamma_curve(gamma), "a gamma tag"


@functools.lru_cache(16)
def _levels(white: int, curve: _Curve = _STRAIGHT) -> np.ndarray:
    """The 8-bit level of each value up to white."""
    return np.rint(np.interp(np.arange(white + 1), np.linspace(0, white, len(curve)), curve)).astype(np.uint8)


def _scaled(image: Image.Image, data: bytes, values: np.ndarray, white: int, curve: _Curve) -> Toned:
    """Wide values as an 8-bit image."""
    chunks = dict(png.chunks(data)) if image.format == "PNG" else {}
    colour, alpha = np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)
    visible = colour
    if "transparency" in image.info:
        opaque = (colour != image.info["transparency"]).any(2)
        visible, alpha = colour[opaque], opaque[..., None] * np.uint16(WHITE_16)
    pixels = _levels(white, curve)[np.minimum(colour, white)]
    if alpha.size:
        pixels = np.dstack([pixels, _levels(white if alpha.max() <= white else WHITE_16)[alpha]])

    notes = []
    if not chunks.get(b"cICP", _SRGB_CODES).startswith(_SRGB_CODES):
        notes.append("tagged as HDR or wide gamut (cICP), which is not applied")
    is_planar = _tag(image, ExifTags.Base.PlanarConfiguration) == _PLANAR and values.shape[2] > 1
    if is_planar and white < WHITE_16 and image.info["compression"] != "raw":
        notes.append("read without the low 8 bits, as compressed planar TIFFs are. PNG would keep them")
    return Toned(from_pixels(pixels), _peak(image, chunks, visible), tuple(notes))


def toned(image: Image.Image, data: bytes, white: int) -> Toned:
    """The image with sRGB's tones. `white` is the set's, for 16-bit files that do not state their own."""
    if _tag(image, ExifTags.Base.SampleFormat) == _SIGNED:
        raise ValueError("its pixels are signed, so black and white are unclear")
    if image.format == "JPEG2000" and image.mode != "I;16" and _jpeg2000_bits(data) > 8:
        # Pillow rounds the brightest values up to 256, which wraps round to black.
        raise ValueError("a colour JPEG 2000 of more than 8 bits is not read, so convert it to PNG")
    curve, tag = _curve(image) or (_STRAIGHT, "")
    # Pillow inverts only those of up to 8 bits.
    is_wide = image.mode[0] in "IF"
    if is_wide and _tag(image, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        curve = curve[::-1]

    if wide := _wide_values(image, data):
        values, own_white = wide
        result, peak, notes = _scaled(image, data, values, own_white or white, curve)
        if own_white:
            peak = None
    elif curve != _STRAIGHT:
        result, peak, notes = eight_bit(image), None, ()
        table, unchanged = _levels(255, curve).tolist(), list(range(256))
        result = result.point(
            [level for band in result.getbands() for level in (unchanged if band == "A" else table)]
        )
    else:
        return Toned(image)
    if tag:
        notes += (f"converted to sRGB by {tag}",)
    result.info = {name: image.info[name] for name in ("exif", "icc_profile") if name in image.info}
    return Toned(result, peak, notes)
