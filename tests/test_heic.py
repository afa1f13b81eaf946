"""HEIC, as phones and cameras save it."""

import io
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from relfast.data import heic
from relfast.data.opening import open_source
from relfast.data.prepare import prepare
from tests.pictures import SIZE, photo, swapping_profile, turned, write

LOSSLESS = {"quality": -1, "chroma": 444}


def save(name, *images, **options):
    Path(name).parent.mkdir(exist_ok=True)
    file = pillow_heif.HeifFile()
    for image in images:
        file.add_from_pillow(image)
    file.save(name, **LOSSLESS | options)


def save_wide(name, mode, values, **options):
    Path(name).parent.mkdir(exist_ok=True)
    pillow_heif.from_bytes(mode, values.shape[1::-1], values.astype("<u2").tobytes()).save(
        name, **LOSSLESS | options
    )


def read(folder, version=2):
    source = open_source(folder, version=version)
    images, report = prepare(source, SIZE, source.channels)
    return images.all().astype(int), report


def assert_like_png(image, tolerance=2):
    write("clean/a.png", image)
    np.testing.assert_allclose(read("photos")[0], read("clean")[0], atol=tolerance)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "a.hif", "misnamed.jpg"])
def test_it_gives_the_pixels_of_a_clean_file(name):
    save(f"photos/{name}", photo())
    assert_like_png(photo())


@pytest.mark.parametrize(("orientation", "stored"), [(6, "ROTATE_90"), (3, "ROTATE_180"), (5, "TRANSPOSE")])
def test_it_is_turned_upright_once(orientation, stored):
    save("photos/a.heic", photo().transpose(Image.Transpose[stored]), exif=turned(orientation).tobytes())
    assert_like_png(photo())


def test_its_colour_profile_is_applied():
    red, green, blue = photo().split()
    save("photos/a.heic", Image.merge("RGB", (green, red, blue)), icc_profile=swapping_profile())
    assert_like_png(photo(), 3)


def test_display_p3_that_is_given_by_its_code_is_converted():
    # sRGB's red is (0.9175, 0.2003, 0.1386) in Display P3, by CSS Color 4.
    codes = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
    save("photos/a.heic", Image.new("RGB", (64, 48), (234, 51, 35)), **codes, full_range_flag=1)
    assert_like_png(Image.new("RGB", (64, 48), (255, 0, 0)), 5)


@pytest.mark.parametrize(("mode", "plain", "brightness"), [("RGB;16", "RGB", 1), ("I;16", "L", 0.2)])
def test_ten_bits_are_scaled_and_a_dark_picture_stays_dark(mode, plain, brightness):
    image = photo().convert(plain).point(lambda level: round(level * brightness))
    save_wide("photos/a.heic", mode, np.asarray(image).astype(int) * 257)
    assert pillow_heif.open_heif("photos/a.heic").info["bit_depth"] == 10
    assert_like_png(image)


def test_of_several_images_the_main_one_is_read_and_not_its_thumbnail(monkeypatch):
    save("photos/a.heic", photo(seed=1), photo(), photo(seed=2), primary_index=1, thumbnails=[80])
    monkeypatch.setattr(pillow_heif.HeifImageFile, "draft", lambda *_: pytest.fail("took a thumbnail"))
    assert_like_png(photo())


def test_one_whose_first_brand_is_shared_with_avif_is_read():
    save("photos/a.heic", photo())
    data = Path("photos/a.heic").read_bytes()
    Path("photos/a.heic").write_bytes(data[:8] + b"mif1" + data[12:])
    avif = io.BytesIO()
    photo().save(avif, "AVIF")
    assert not heic.begins(avif.getvalue())
    assert_like_png(photo())


def test_hdr_and_damaged_files_are_skipped_and_named():
    save("photos/good.heic", photo())
    data = Path("photos/good.heic").read_bytes()
    Path("photos/cut.heic").write_bytes(data[: len(data) // 2])
    Path("photos/header.heic").write_bytes(data[:60])
    codes = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    save("photos/pq.hif", photo(), **codes, full_range_flag=1)
    images, report = read("photos")
    assert len(images) == 1
    assert [line.split("'")[1] for line in report[1:]] == ["cut.heic", "header.heic", "pq.hif"]
    assert "it is HDR" in report[-1]


@pytest.mark.parametrize("names", [["b.heic", "c.jpg"], ["c.jpg"]], ids=str)
def test_without_the_extra_the_report_names_it_and_installing_it_is_enough(monkeypatch, names):
    write("photos/a.png")
    for name in names:
        save(f"photos/{name}", photo())
    with monkeypatch.context() as patch:
        patch.setattr(heic, "is_installed", lambda: False)
        images, report = read("photos")
    assert len(images) == 1
    assert ["pip install pillow-heif" in line for line in report[1:]] == [True] * len(names)
    assert len(read("photos")[0]) == 1 + len(names)


def test_a_released_run_keeps_passing_over_them():
    write("photos/a.png")
    for name in ("b.heic", "c.jpg"):
        save(f"photos/{name}", photo())
    assert len(read("photos", version=1)[0]) == 1
