"""16-bit files, and the tags that say what a file's values stand for."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from relfast.system.size import Size
from tests.pictures import flat, png_of, prepared, put, tiff_of, turned

COLOUR = np.random.default_rng(0).integers(0, 256, (16, 24, 3))
GREY = COLOUR[..., 0]


def wide(levels, white):
    return np.rint(levels / 255 * white).astype(np.uint16)


def by_pillow(values, kind, **options):
    Image.fromarray(values).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pnm_of(values, top=65535):
    return f"P{5 if values.ndim == 2 else 6} 24 16 {top}\n".encode() + values.astype(">u2").tobytes()


def read(*files, **options):
    for number, data in enumerate(files):
        put(f"photos/{number}", data)
    images, report = prepared(size=Size(24, 16), **options)
    return images.all().astype(int), " | ".join(report)


def assert_like(image, expected, tolerance=0):
    assert np.abs(image - np.atleast_3d(expected)).max() <= tolerance


def with_alpha(values):
    return np.dstack([values, np.full_like(values, 65535, shape=GREY.shape)])


WRITERS = {
    "grey PNG": (GREY, png_of),
    "colour PNG": (COLOUR, png_of),
    "grey PNG with alpha": (GREY, lambda values: png_of(with_alpha(values))),
    "colour PNG with alpha": (COLOUR, lambda values: png_of(with_alpha(values))),
    "grey TIFF": (GREY, tiff_of),
    "colour TIFF": (COLOUR, tiff_of),
    "packed colour TIFF": (
        COLOUR,
        lambda values: tiff_of(values, zlib.compress(values.tobytes()), Compression=8),
    ),
    "PGM": (GREY, pnm_of),
    "PPM": (COLOUR, pnm_of),
    "JPEG 2000": (GREY, lambda values: by_pillow(values, "JPEG2000")),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_sets_white_is_that_of_its_bits_and_a_dark_frame_stays_dark(kind, bits):
    levels, write = WRITERS[kind]
    (dark, bright), report = read(*(write(wide(each, 2**bits - 1)) for each in (levels // 8, levels)))
    assert_like(bright, levels)
    assert_like(dark, levels // 8)
    assert f"{2**bits - 1:,}" in report


def test_images_that_are_decoded_as_they_are_taken_have_the_sets_white_too():
    images, _ = read(png_of(wide(COLOUR // 8, 4095)), png_of(wide(COLOUR, 4095)), keep_pixels=False)
    assert_like(images[0], COLOUR // 8)
    assert prepared(size=Size(24, 16), keep_pixels=False)[0].original(0) is None


def twelve_bits_packed(values):
    first, second = values.reshape(-1, 2).T
    return np.uint8([first >> 4, (first & 15) << 4 | second >> 8, second & 255]).T.tobytes()


DARK = GREY // 8
STATED = {
    "sBIT, not scaled up": png_of(wide(DARK, 4095), sBIT=b"\x0c"),
    "sBIT, scaled up": png_of(wide(wide(DARK, 4095) / 4095 * 255, 65535), sBIT=b"\x0c"),
    "sBIT, shifted up": png_of(wide(DARK, 4095) << 4, sBIT=b"\x0c"),
    "MaxSampleValue": tiff_of(wide(DARK, 4095), MaxSampleValue=4095),
    "BitsPerSample": tiff_of(wide(DARK, 4095), twelve_bits_packed(wide(DARK, 4095)), BitsPerSample=12),
    "maxval": pnm_of(wide(DARK, 1000), 1000),
    "maxval in text": b"P2 24 16 1000 " + " ".join(map(str, wide(DARK, 1000).flat)).encode() + b"\n",
}


@pytest.mark.parametrize("tag", STATED)
def test_a_dark_set_that_states_its_depth_stays_dark(tag):
    assert_like(read(STATED[tag])[0][0], DARK)


@pytest.mark.parametrize(
    ("values", "white"),
    [(np.uint8(255 - GREY), 255), (wide(255 - GREY, 65535), 65535), (np.float32(1 - GREY / 255), 1)],
)
def test_a_tiff_may_have_white_at_zero(values, white):
    data = tiff_of(values, PhotometricInterpretation=0, SampleFormat=3 if white == 1 else 1)
    assert_like(read(data)[0][0], GREY)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_signed_values_are_skipped_as_unclear(dtype):
    images, report = read(png_of(np.uint8(GREY)), tiff_of((GREY - 128).astype(dtype), SampleFormat=2))
    assert len(images) == 1
    assert "skipped '1': its pixels are signed" in report


def test_a_colour_jpeg_2000_of_more_than_8_bits_is_skipped_and_named():
    data = by_pillow(np.uint8(COLOUR), "JPEG2000", no_jp2=True)
    images, report = read(data, data.replace(b"\x07\1\1" * 3, b"\x0b\1\1" * 3, 1))
    assert_like(images, COLOUR)
    assert "skipped '1': a colour JPEG 2000 of more than 8 bits" in report


@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_16_bit_file_is_made_upright(levels):
    stored = np.ascontiguousarray(np.rot90(wide(levels, 4095)))
    images, report = read(tiff_of(stored, Orientation=6), png_of(stored, eXIf=turned(6).tobytes()[6:]))
    assert_like(images, levels)
    assert "originals" not in report


@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_16_bit_key_is_transparent_and_is_not_the_sets_white(levels):
    values, expected = wide(levels, 4095), levels.copy()
    values[:4], expected[:4] = 40_000, 255
    images, report = read(png_of(values, tRNS=struct.pack(">H", 40_000) * np.size(values[0, 0])))
    assert_like(images[0], expected)
    assert "1 image is partly transparent, and laid on white" in report


def linear(levels):
    """sRGB's curve, from IEC 61966-2-1."""
    return np.where(levels > 10, ((levels / 255 + 0.055) / 1.055) ** 2.4, levels / 255 / 12.92) * 255


@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_pngs_gamma_is_applied_unless_it_is_srgbs(levels):
    one, usual = struct.pack(">I", 100_000), struct.pack(">I", 45_455)
    images, report = read(
        png_of(wide(linear(levels), 65535), gAMA=one),
        png_of(np.uint8(levels), gAMA=usual),
        png_of(np.uint8(levels), gAMA=one, sRGB=b"\0"),
        png_of(np.full(levels.shape, 128, np.uint8), gAMA=one),
    )
    assert_like(images[:3], levels)
    assert_like(images[3], 188)
    assert "2 images are converted to sRGB by a gamma tag" in report


def linear_grey_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    body = struct.pack(">I4sII4s8x", 1, b"kTRC", 144, 12, b"curv")  # A curve with no points is the identity.
    return struct.pack(">I", 128 + len(body)) + srgb[4:16] + b"GRAY" + srgb[20:128] + body


def test_a_grey_profile_is_applied():
    profile = linear_grey_profile()
    images, report = read(
        by_pillow(wide(linear(GREY), 65535), "PNG", icc_profile=profile),
        by_pillow(wide(linear(GREY), 65535), "TIFF", icc_profile=profile),
        by_pillow(np.full(GREY.shape, 128, np.uint8), "JPEG", icc_profile=profile),
    )
    assert_like(images[:2], GREY, tolerance=1)
    assert_like(images[2], 188)
    assert "3 images are converted to sRGB by a grey colour profile" in report


def test_a_set_that_stays_nearly_black_is_reported():
    assert "3 images are nearly black" in read(flat(0), flat(1), flat(15), flat(200))[1]
