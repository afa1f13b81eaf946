"""The same picture gives the same tensor, however it was saved and whichever loader reads it."""

import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from relfast.data import loaders
from relfast.data.opening import open_source
from relfast.data.order import Order
from relfast.system.size import Size
from relfast.system.world import World
from tests.pictures import SIZE, photo, png, png_of, prepared, put, swapping_profile, through, turned, write

pytestmark = pytest.mark.usefixtures("_dali_decodes_it_all")
LOADERS = ["resident", "cache", "dali"]
EXPECTED = np.asarray(ImageOps.fit(photo(), SIZE, Image.Resampling.LANCZOS)).astype(int)


@pytest.fixture
def _dali_decodes_it_all(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "DALI cannot" in record.message]


@pytest.fixture(params=LOADERS)
def loader(request):
    return request.param


def assert_all_like(images, expected, count, mean=2.0):
    assert len(images) == count
    errors = np.abs(images - expected).mean((1, 2, 3))
    assert errors.max() < mean, errors


def test_every_format_gives_the_same_picture(loader, device):
    picture, best = photo(), {"quality": 95, "subsampling": 0}
    write("photos/a.jpg", **best)
    write("photos/progressive.jpeg", progressive=True, **best)
    write("photos/cmyk.jpg", picture.convert("CMYK"), **best)
    write("photos/palette.png", picture.quantize())
    write("photos/opaque.png", picture.convert("RGBA"))
    write("photos/large.jpg", photo(1603, 961), **best)
    write("photos/moving.gif", save_all=True, append_images=[photo(seed=1)])
    write("photos/bad exif.jpg", exif=b"Exif\0\0junk", **best)
    write("photos/xmp.jpg", xmp=b'<x tiff:Orientation="6"/>', **best)
    write("photos/phone.jpg", format="MPO", save_all=True, append_images=[photo(seed=1)], **best)
    write("photos/really a png.jpg", format="PNG")
    write("photos/no suffix", format="JPEG", **best)
    for suffix in ("png", "bmp", "tif", "gif", "ppm", "jp2"):
        write(f"photos/a.{suffix}")
    for suffix in ("webp", "avif"):
        write(f"photos/a.{suffix}", quality=98)
    rows = b"".join(b"\0" + (row.astype(">u2") * 257).astype(">u2").tobytes() for row in np.asarray(picture))
    Path("photos/16-bit.png").write_bytes(png(*picture.size, 16, rows))
    assert_all_like(through(loader, device=device)[0], EXPECTED, 21, mean=4)  # 256 colours cost 3.4.


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_applied(loader, suffix):
    for orientation in range(1, 9):
        # Pillow's own reading of the tag says which stored picture is upright under it.
        for stored in (photo(), *map(photo().transpose, Image.Transpose)):
            stored.info["exif"] = turned(orientation).tobytes()
            if ImageOps.exif_transpose(stored).tobytes() == photo().tobytes():
                write(
                    f"photos/{orientation}.{suffix}",
                    stored,
                    exif=turned(orientation),
                    **{"quality": 98} if suffix in ("jpg", "webp") else {},
                )
    images, report = through(loader)
    assert_all_like(images, EXPECTED, 8)
    assert "the originals are 160x96" in report[0]


@pytest.mark.parametrize("channels", [1, 3])
def test_wide_grey_images_are_scaled_and_not_clipped(loader, channels):
    grey = np.asarray(photo().convert("L"))
    write("photos/8.png", Image.fromarray(grey))
    write("photos/8.jpg", Image.fromarray(grey), quality=95)
    write(
        "photos/colour.png" if channels == 1 else "photos/8.bmp",
        photo() if channels == 1 else Image.fromarray(grey),
    )
    for suffix in ("png", "tif", "pgm"):
        write(f"photos/16.{suffix}", Image.fromarray(grey.astype(np.uint16) * 257))
    write("photos/big-endian.tif", Image.fromarray((grey.astype(np.uint16) * 257).astype(">u2")))
    write("photos/float.tif", Image.fromarray(grey / np.float32(255)))
    write("photos/unclear.tif", Image.fromarray(grey.astype(np.float32)))
    images, report = through(loader, channels=channels)
    assert_all_like(images, (EXPECTED @ [0.299, 0.587, 0.114])[..., None], 8)
    assert any("'unclear.tif'" in line and "black and white are unclear" in line for line in report)


def half_clear():
    pixels = np.full((24, 32, 4), (90, 90, 90, 255), np.uint8)
    pixels[:, 16:] = 7, 7, 7, 0
    return Image.fromarray(pixels)


def test_transparency_is_laid_on_white(loader):
    write("photos/rgba.png", half_clear())
    write("photos/grey.png", half_clear().convert("LA"))
    write("photos/keyed.png", half_clear().convert("RGB"), transparency=(7, 7, 7))
    write("photos/palette.png", half_clear().quantize())
    write("photos/a.gif", half_clear())
    write("photos/a.webp", half_clear(), lossless=True)
    assert_all_like(through(loader)[0], np.repeat([90, 255], 16)[:, None], 6, mean=0.1)


@pytest.mark.parametrize("loader", LOADERS[:2])
def test_alpha_is_kept_on_request(loader):
    write("photos/a.png", half_clear())
    write("photos/b.png", half_clear().convert("RGB"))
    clear, opaque = through(loader, channels=4)[0]
    assert (clear[0, 0].tolist(), clear[0, -1].tolist(), opaque[0, -1].tolist()) == (
        [90, 90, 90, 255],
        [0] * 4,
        [7, 7, 7, 255],
    )


def test_a_colour_profile_is_applied(loader):
    profile = swapping_profile()
    swapped = Image.fromarray(np.asarray(photo())[..., [1, 0, 2]])
    write("photos/a.png", swapped, icc_profile=profile)
    write("photos/a.jpg", swapped, icc_profile=profile, quality=98)
    write("photos/broken.png", icc_profile=b"not a profile")
    put("photos/16.png", png_of(np.asarray(swapped, np.uint16) * 257, iCCP=b"a\0\0" + zlib.compress(profile)))
    assert_all_like(through(loader)[0], EXPECTED, 4)


def test_images_are_found_and_the_rest_is_ignored(loader):
    for name in ("A.JPG", "deep/er/still/b.Png", "with space.png", "猫/ねこ.png", "кот.png", "\udcff.png"):
        write(f"photos/{name}", quality=98)
    for name in ("__MACOSX/c.jpg", "._A.JPG", ".thumbnails/d.jpg", "@eaDir/e.jpg", "runs/a/reals.png"):
        write(f"photos/{name}", photo(seed=1))
    for name in (
        "Thumbs.db",
        "A.txt",
        "clip.mov",
        "1.JXL",
        "2.jxl",
        "runs/a/config.json",
        "runs/a/metrics.jsonl",
    ):
        Path("photos", name).write_text("other")
    write("photos/raw.dng", photo(seed=1), format="TIFF")
    images, report = through(loader)
    assert_all_like(images, EXPECTED, 6)
    assert report[1:] == [
        "not read, so convert them to JPEG or PNG: 2 .jxl, 1 .dng",
        "not images: 1 .txt",
        "not images: 1 .mov",
    ]


def test_bad_files_are_found_before_training_skipped_and_named(loader):
    for name in ("a.jpg", "cut.jpg", "cut.png", "z.jpg"):
        write(f"photos/{name}", quality=98)
    for path in Path("photos").glob("cut.*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    Path("photos/empty.jpg").touch()
    Path("photos/page.jpg").write_text("<html>404</html>")
    Path("photos/script.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Path("photos/huge.png").write_bytes(png(16_000, 16_000))
    images, report = through(loader)
    assert_all_like(images, EXPECTED, 2)
    causes = {
        "cut.jpg": "truncated",
        "cut.png": "truncated",
        "empty.jpg": "empty",
        "huge.png": "250 megapixels",
    }
    causes |= dict.fromkeys(["page.jpg", "script.png"], "not in a format that is read")
    for line, (name, cause) in zip(report[1:], causes.items(), strict=True):
        assert line.startswith(f"skipped '{name}'")
        assert cause in line


def test_mixed_sizes_are_antialiased_and_cropped_about_their_centres(loader):
    for name, (width, height) in {"wide": (400, 120), "tall": (160, 300), "small": (20, 15)}.items():
        sheet, picture = Image.new("RGB", (width, height)), photo(min(160, width), min(120, height))
        sheet.paste(picture, ((width - picture.width) // 2, (height - picture.height) // 2))
        write(f"photos/{name}.png", sheet)
    write("photos/zebra.png", Image.fromarray(np.tile(np.uint8([0, 255]), (99, 66))))
    images, report = through(loader)
    assert_all_like(images[:3, 2:-2, 2:-2], np.asarray(photo(*SIZE))[2:-2, 2:-2], 3)
    assert np.abs(images[3, :, 2:-2] - 127.5).max() < 4
    assert report == [
        "the originals are of mixed sizes, from 20x15 to 400x120; 1 were enlarged; "
        "cropping removes 30% of an image on average, and up to 60%"
    ]


def test_the_report_tells_portraits_from_landscapes_and_gives_the_share_that_is_cropped():
    write("photos/a.png", photo(64, 48))
    assert prepared()[1] == ["the originals are 64x48; 0 were enlarged"]
    assert prepared(size=Size(64, 48))[1] == []
    write("photos/b.png", photo(48, 64))
    assert prepared(size=Size(32, 32))[1] == [
        "the originals are of mixed sizes, from 48x64 to 64x48; 0 were enlarged; cropping removes 25% of each"
    ]


@pytest.mark.parametrize("chunk", ["zTXt", "iTXt", "iCCP"])
def test_a_pngs_metadata_may_be_large_up_to_the_stated_limit(chunk):
    start = b"name\0\1\0\0\0" if chunk == "iTXt" else b"name\0\0"
    for name, length in (("large", 3 * 2**20), ("too large", 65 * 2**20)):
        put(
            f"photos/{name}.png",
            png_of(np.asarray(photo()), **{chunk: start + zlib.compress(bytes(length), 1)}),
        )
    images, report = through("cache")
    assert_all_like(images, EXPECTED, 1)
    assert report[1:] == ["skipped 'too large.png': its metadata unpacks to more than 64 MiB"]


def test_dali_and_the_other_loaders_agree_on_sharp_pictures(device):
    for seed in range(4):
        noise = np.random.default_rng(seed).integers(0, 256, (30 + seed, 50, 3), dtype=np.uint8)
        write(
            f"photos/{seed}.jpg",
            Image.fromarray(noise).resize((333 + 11 * seed, 201 + 40 * seed)),
            quality=95,
        )
    resident, cached, dali = (through(loader, device=device)[0] for loader in LOADERS)
    assert np.array_equal(resident, cached)
    assert_all_like(dali[:2], resident[:2], 2, mean=2.5)
    assert_all_like(dali[2:], resident[2:], 2, mean=5)  # Just large enough to be decoded at an eighth.


@pytest.mark.parametrize(("count", "batch"), [(10, 4), (3, 8)])
def test_each_epoch_shows_every_image_once_over_the_ranks_and_a_restart_keeps_the_order(
    loader, device, count, batch
):
    for level in range(count):
        write(f"photos/{level}.png", Image.new("L", (20, 20), level))
    images = prepared(size=Size(16, 16), channels=1, keep_pixels=loader != "dali")[0]

    def shown(steps, world):
        feed = loaders.create(loader, images, Order(3, count, 2, batch, world), device)
        return torch.stack(
            [feed.seek(step) or feed.next()[:, 0, 8, 8].clone().view(2, -1) for step in steps]
        ).cpu()

    whole = shown(range(30), World())
    epochs = whole.view(-1, count)
    assert (epochs.sort().values == torch.arange(count)).all()
    assert len(epochs.unique(dim=0)) > 5
    steps = [7, 8, 9, 2, 3, 29]
    assert torch.equal(torch.cat([shown(steps, World(rank, 2)) for rank in (0, 1)], 2), whole[steps])


def test_dali_is_given_the_original_files():
    write("photos/a.jpg")
    write("photos/b.gif")
    images = prepared(keep_pixels=False)[0]
    assert images.original(0) == (Path("photos/a.jpg").read_bytes(), Size(160, 96))
    assert images.original(1) is None
    assert not list(Path("cache").rglob("*.pixels"))


def test_auto_takes_dali_only_for_files_that_neither_the_device_nor_the_disk_can_hold(monkeypatch):
    def choice(name="photos", size=SIZE, channels=3, memory=0, free=0):
        monkeypatch.setattr("relfast.system.hardware.memory", lambda device: memory)
        monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free))
        return loaders.choose("auto", open_source(name, writable=False), size, channels, torch.device("cpu"))

    write("photos/a.png")
    np.save("array.npy", np.asarray(photo())[None])
    assert [choice(memory=10**6), choice(), choice(free=10**10)] == ["resident", "dali", "cache"]
    prepared()
    assert [choice(), choice(size=Size(16, 16))] == ["cache", "dali"]
    assert [choice(channels=4), choice("array.npy")] == ["cache", "cache"]
    monkeypatch.setattr(loaders, "has_dali", lambda: False)
    assert choice(size=Size(16, 16)) == "cache"
