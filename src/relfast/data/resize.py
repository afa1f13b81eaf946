"""Turns any decoded image into a run's channels and size."""

import contextlib
import functools
import io
import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms

from relfast.system.size import Size

_T = Image.Transpose
# EXIF's orientations. From 5 on, width and height are swapped.
_TURNS = dict(
    enumerate(
        [
            _T.FLIP_LEFT_RIGHT,
            _T.ROTATE_180,
            _T.FLIP_TOP_BOTTOM,
            _T.TRANSPOSE,
            _T.ROTATE_270,
            _T.TRANSVERSE,
            _T.ROTATE_90,
        ],
        start=2,
    )
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def orientation(image: Image.Image) -> int:
    """By the EXIF block alone, as browsers and DALI go. A TIFF has none, and Pillow turns it itself."""
    if not image.info.get("exif"):
        return 1
    with contextlib.suppress(SyntaxError, ValueError, struct.error):  # A damaged block spoils no pixel.
        (exif := Image.Exif()).load(image.info["exif"])
        if (value := exif.get(ExifTags.Base.Orientation)) in _TURNS:
            return int(value)
    return 1


def as_stored(image: Image.Image, size: tuple[int, int]) -> Size:
    """An upright size as the file has it, or the reverse."""
    return Size(*size[::-1]) if orientation(image) >= 5 else Size(*size)


def crop_box(source: tuple[float, float], size: Size) -> tuple[float, float, float, float]:
    """The largest central part that has the shape of `size`: left, top, right, bottom."""
    scale = min(source[0] / size.width, source[1] / size.height)
    left, top = (max(0, (whole - side * scale) / 2) for whole, side in zip(source, size, strict=True))
    return left, top, source[0] - left, source[1] - top


@functools.lru_cache(16)
def to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the pixels can be taken as sRGB: viewers too pass over a profile that does not apply."""
    if not profile or mode not in ("RGB", "RGBA", "CMYK"):
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, mode.replace("CMYK", "RGB")
        )
    except (OSError, ImageCms.PyCMSError):
        return None


def eight_bit(image: Image.Image) -> Image.Image:
    """In a mode that can be resampled. Pillow's own conversion would clip wide values."""
    if image.mode[0] in "IF":
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        signed = image.mode == "I" and image.format == "TIFF"
        if signed or not (values.min() >= 0 and values.max() <= white):
            raise ValueError("its pixels are signed or 32-bit, so black and white are unclear")
        return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        return image.convert("RGBA")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def fit(
    image: Image.Image, size: Size, channels: int, extent: tuple[float, float] | None = None
) -> np.ndarray:
    """H×W×C uint8: upright, in sRGB, resized with antialiasing and cropped about its centre.

    Without a fourth channel, transparency is laid on white. `extent` is the picture's exact size, where a
    reduced decoding has rounded it up.
    """
    image.load()
    turn, profile, stored = (
        _TURNS.get(orientation(image)),
        image.info.get("icc_profile"),
        as_stored(image, size),
    )
    # The rest is done on the small image, where it costs little.
    image = eight_bit(image)
    if image.size != stored:
        image = image.resize(
            stored, Image.Resampling.LANCZOS, crop_box(extent or image.size, stored), reducing_gap=3
        )
    if turn is not None:
        image = image.transpose(turn)
    if transform := to_srgb(profile, image.mode):
        image = transform.apply(image)
    if image.mode == "RGBA":
        # What lies under a clear pixel differs from one program to the next.
        ground = Image.new("RGBA", image.size, (255, 255, 255, 0 if channels == 4 else 255))
        image = Image.alpha_composite(ground, image)
        if channels == 4:
            image.paste((0, 0, 0, 0), mask=image.getchannel("A").point(lambda alpha: 255 * (alpha == 0)))
    if image.mode != _MODES[channels]:
        image = image.convert(_MODES[channels])
    return np.asarray(image).reshape(size.height, size.width, channels)


def from_pixels(pixels: np.ndarray) -> Image.Image:
    """An H×W×C uint8 array as an image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
