"""HEIC, which phones save. The optional pillow-heif decodes it."""

import functools
import importlib.util
import io
import struct
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageCms

FORMAT = "HEIF"
SUFFIXES = frozenset({".heic", ".heif", ".hif"})
REMEDY = "pip install pillow-heif"
_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"}
# From ITU-T H.273: the primaries that are sRGB's or unknown, and the curves PQ and HLG.
_PLAIN_PRIMARIES, _HDR_CURVES = (0, 1, 2), (16, 18)
_SRGB = (0.64, 0.33), (0.3, 0.6), (0.15, 0.06), (0.3127, 0.329)


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


def begins(head: bytes) -> bool:
    """By all the file's brands, as the first may be one that AVIF has too."""
    brands = head[8 : int.from_bytes(head[:4])]
    return head[4:8] == b"ftyp" and any(brands[i : i + 4] in _BRANDS for i in range(0, len(brands), 4))


def _to_xyz(chromaticities: tuple[tuple[float, float], ...]) -> np.ndarray:
    """The matrix for linear RGB, from the x and y of red, green, blue and white."""
    *primaries, white = (np.array([x, y, 1 - x - y]) / y for x, y in chromaticities)
    matrix = np.column_stack(primaries)
    return matrix * np.linalg.solve(matrix, white)


@functools.lru_cache(16)
def _profile(chromaticities: tuple[tuple[float, float], ...]) -> bytes:
    """sRGB's ICC profile with these primaries, under another name. Pillow cannot make one."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    # A tag's entry gives where it lies. Its three numbers follow eight bytes of its type.
    places = [
        struct.unpack_from(">4xI", profile, profile.index(tag))[0] + 8 for tag in (b"rXYZ", b"gXYZ", b"bXYZ")
    ]
    srgb = np.array([struct.unpack_from(">3i", profile, place) for place in places]).T
    ours = srgb @ np.linalg.solve(_to_xyz(_SRGB), _to_xyz(chromaticities))
    for place, column in zip(places, ours.T, strict=True):
        struct.pack_into(">3i", profile, place, *map(round, column))
    return bytes(profile.replace("sRGB".encode("utf-16-be"), "nclx".encode("utf-16-be")))


def _chromaticities(codes: Mapping[str, float]) -> tuple[tuple[float, float], ...]:
    colours = ("red", "green", "blue", "white")
    return tuple((codes[f"color_primary_{each}_x"], codes[f"color_primary_{each}_y"]) for each in colours)


def opened(data: bytes) -> Image.Image:
    """The file's main image, already upright. Colours that it gives by codes become a profile."""
    from pillow_heif import HeifImageFile

    image = HeifImageFile(io.BytesIO(data))
    if (codes := image.info.get("nclx_profile")) and not image.info.get("icc_profile"):
        if codes["transfer_characteristics"] in _HDR_CURVES:
            raise ValueError("it is HDR, which has no one look on a plain screen. Export it as JPEG")
        if codes["color_primaries"] not in _PLAIN_PRIMARIES and not image.mode.startswith(("L", "I")):
            image.info["icc_profile"] = _profile(_chromaticities(codes))
    return image
