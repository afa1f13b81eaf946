"""Folders and archives: what is found in them, their classes, and the cache."""

import dataclasses
import json
import os
import shutil
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from relfast import train
from relfast.data import image_file, loaders
from relfast.data.opening import open_source
from relfast.data.order import Order
from relfast.system.errors import UserError
from relfast.system.size import Size
from tests.helpers import RUN, assert_same_run, contents, train_tiny
from tests.pictures import flat, photo, prepared, put, through, write, zip_without_flags

NAMES = ["pets/dog/2.png", "pets/cat/b.jpg", "pets/dog/old/1.png", "pets/cat/a.png"]


@pytest.fixture
def photos():
    for seed, name in enumerate(NAMES):
        write(f"photos/{name}", photo(seed=seed))


def archive(name):
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as file:
            for member in NAMES:
                file.write(f"photos/{member}", member)
    else:
        with tarfile.open(name, "w:" + name.partition(".tar")[2][1:]) as file:
            for member in NAMES:
                file.add(f"photos/{member}", f"./{member}")
    return name


ARCHIVES = ["a.zip", "a.tar", "a.tar.gz", "a.tar.xz"]


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_gives_what_its_folder_does(photos, name):
    folder, packed = (prepared(source, labelled=True)[0] for source in ("photos", archive(name)))
    assert np.array_equal(packed.all(), folder.all())
    assert packed.fingerprint == folder.fingerprint
    assert (packed.classes, packed.labels.tolist()) == ({"cat": 2, "dog": 2}, [0, 0, 1, 1])


@pytest.mark.parametrize("name", ARCHIVES)
def test_dali_reads_an_archive(photos, name):
    assert np.abs(through("dali", archive(name))[0] - prepared()[0].all()).mean() < 1.5


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_broken_archive_is_refused_wherever_it_is_cut(photos, name):
    whole = Path(archive(name)).read_bytes()
    second = tarfile.open(name).getmembers()[1].offset if name == "a.tar" else 7  # noqa: SIM115
    for length in (0, 100, second, len(whole) // 3, len(whole) // 2):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"cannot read .*{name}: it is damaged"):
            prepared(name)


def test_a_damaged_member_is_skipped_and_named(photos):
    data = bytearray(Path(archive("a.zip")).read_bytes())
    data[500] ^= 255
    Path("a.zip").write_bytes(data)
    images, report = prepared("a.zip")
    assert images.count == 3
    assert report[-1].startswith("skipped 'pets/dog/2.png'")


def test_an_archives_own_paths_are_never_written(tmp_path):
    write("work/a.png")
    os.chdir("work")
    with zipfile.ZipFile("a.zip", "w") as zipped, tarfile.open("a.tar", "w") as tarred:
        for name in ("../escaped.png", f"{tmp_path}/absolute.png"):
            zipped.writestr(name, Path("a.png").read_bytes())
            tarred.add("a.png", name)
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, f"{tmp_path}/work/a.png"
        tarred.addfile(link)
    assert [prepared(name)[0].count for name in ("a.zip", "a.tar")] == [2, 2]
    assert list(tmp_path.rglob("*.png")) == [tmp_path / "work/a.png"]


def test_stylegans_labels_are_read(photos):
    with zipfile.ZipFile(archive("a.zip"), "a") as file:
        file.writestr("dataset.json", json.dumps({"labels": list(zip(NAMES, [7, 3, 3, 10], strict=True))}))
    images = prepared("a.zip", labelled=True)[0]
    assert (list(images.classes), images.labels.tolist()) == (["3", "7", "10"], [2, 0, 1, 0])


def test_an_image_without_a_class_is_named(photos):
    write("photos/pets/stray.png")
    with pytest.raises(UserError, match=r"'pets/stray\.png'.* is not in a class's sub-folder"):
        prepared(labelled=True)


def packed(folder, kind):
    return folder if kind == "folder" else shutil.make_archive("packed", kind, ".", folder)


@pytest.mark.parametrize("kind", ["folder", "zip", "tar"])
@pytest.mark.parametrize(
    "marks", [["config.json", "metrics.jsonl"], ["config.json"], ["generator.safetensors"]]
)
def test_a_runs_own_pictures_are_passed_over(photos, kind, marks):
    for name in ("reals.png", "samples/0000001.png", *marks):
        put(f"photos/runs/a/{name}", flat(9))
    put("photos/pets/config.json", b"{}")
    assert prepared(packed("photos", kind))[0].count == len(NAMES)


@pytest.mark.parametrize("kind", ["folder", "zip", "gztar"])
@pytest.mark.parametrize("name", ["v1.2", ".hidden", "set.zip", "set.npy", "~set", "caf\udce9"], ids=ascii)
def test_a_sets_folder_may_have_any_name(kind, name):
    for member in ("St. Bernard/a.b.png", "\u732b/1.png", ".DS_Store", "\u732b/.DS_Store", ".cache/a.png"):
        put(f"{name}/{member}", flat(99))
    if kind == "zip":
        zip_without_flags(
            "a.zip", {os.fsencode(p): p.read_bytes() for p in Path(name).rglob("*") if p.is_file()}
        )
    images, report = prepared("a.zip" if kind == "zip" else packed(name, kind), Size(16, 16), labelled=True)
    assert (images.classes, report[1:]) == ({"St. Bernard": 1, "\u732b": 1}, [])


def unicode_path(raw, name):
    return struct.pack("<HHBI", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(raw)) + name.encode()


@pytest.mark.parametrize(
    ("raw", "system", "extra", "expected"),
    [
        ("кот/a.png".encode(), 3, b"", "кот"),
        ("кот/a.png".encode(), 0, b"", "кот"),
        ("cafe\u0301/a.png".encode(), 3, b"", "caf\u00e9"),
        ("café/a.png".encode("cp437"), 0, b"", "café"),
        (b"caf\xe9/a.png", 3, b"", "caf\udce9"),
        (b"???/a.png", 0, unicode_path(b"???/a.png", "кот/a.png"), "кот"),
        (b"renamed/a.png", 0, unicode_path(b"???/a.png", "кот/a.png"), "renamed"),
    ],
    ids=["Linux", "Windows", "macOS", "DOS", "Latin-1", "Unicode path", "outdated Unicode path"],
)
def test_a_zips_names_read_as_they_were_written(raw, system, extra, expected):
    zip_without_flags("a.zip", {raw: flat(50), b"0/b.png": flat(99)}, system, {raw: extra})
    assert list(prepared("a.zip", labelled=True)[0].classes) == ["0", expected]


def test_a_folder_without_images_gets_a_clear_answer():
    Path("photos").mkdir()
    with pytest.raises(UserError, match="photos is empty"):
        prepared()
    for name in ("a.jxl", "b.jxl", "notes.txt", "c.jpg"):
        Path("photos", name).write_text("other")
    with pytest.raises(UserError, match=r"no images that can be read\. It holds 2 \.jxl.*convert them"):
        prepared()


def test_links_are_followed_once(photos):
    write("elsewhere/c.png")
    Path("photos/loop").symlink_to(".")
    Path("photos/more").symlink_to("../elsewhere")
    Path("photos/self.png").symlink_to("self.png")
    os.mkfifo("photos/pipe.png")
    images, report = prepared()
    assert images.count == 5
    assert "'loop/' links to a folder that is already read, and is read once" in report
    assert "'self.png' cannot be read: Too many levels of symbolic links" in report


@pytest.mark.parametrize(
    ("sizes", "expected"), [([(160, 120)] * 3, (160, 120)), ([(160, 120), (120, 160), (300, 90)], (120, 120))]
)
def test_the_typical_size_comes_from_the_data(sizes, expected):
    for number, size in enumerate(sizes):
        write(f"photos/{number}.png", photo(*size))
    assert open_source("photos").size == expected


def test_one_colour_image_among_many_grey_ones_makes_a_set_colour():
    for number in range(300):
        write(f"photos/{number:03}.png", Image.new("L", (16, 16), number % 256))
    assert open_source("photos").channels == 1
    write("photos/297.png")
    images = prepared(size=Size(16, 16), channels=open_source("photos").channels)[0].all()
    assert np.array_equal(images[:297, 0, 0], np.arange(297)[:, None].repeat(3, 1) % 256)


def test_files_are_decoded_once_and_again_when_one_changes(photos, monkeypatch):
    decoded, real = [], image_file.decode
    monkeypatch.setattr(image_file, "decode", lambda *arguments: decoded.append(1) or real(*arguments))
    first = prepared()[0]
    before = first.all()
    assert np.array_equal(prepared()[0].all(), before)
    assert len(decoded) == 4

    changed = Path("photos", NAMES[0])
    status = changed.stat()
    write(changed, photo(seed=9))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = prepared()[0]
    assert second.fingerprint != first.fingerprint
    assert not np.array_equal(second.all(), before)
    assert np.array_equal(first.all(), before)  # A run that is under way keeps its own.

    (pixels,) = Path("cache").rglob("*.pixels")
    expected = second.all()
    os.truncate(pixels, 100)
    assert np.array_equal(prepared()[0].all(), expected)
    assert Path("cache/relfast").stat().st_mode & 0o077 == 0


def test_a_batch_that_dali_cannot_decode_does_not_end_the_run(photos, caplog):
    images = prepared(keep_pixels=False)[0]
    spoilt = dataclasses.replace(
        images, original=lambda i: (b"\xff\xd8\xff junk", Size(9, 9)) if i == 2 else images.original(i)
    )
    order = Order(0, 4, 1, 2)
    feed = loaders.create("dali", spoilt, order, torch.device("cpu"))
    for step, row in enumerate(order.rows(0, 6)):
        feed.seek(step)
        assert np.abs(feed.next().permute(0, 2, 3, 1).numpy() - images.take(row).astype(int)).mean() < 1.5
    assert sum("DALI cannot" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("loader", ["resident", "cache", "dali"])
def test_a_folder_trains_and_continues_exactly_from_a_copy(photos, loader):
    flags = ["--data=photos", "--loader", loader, "--eval-every=3"]
    train_tiny(*flags, "--steps=6", "--out=whole")
    train_tiny(*flags, "--steps=3", "--out=run")
    shutil.copytree("photos", "copy")
    train.main(["--out=run", "--steps=6", "--data=copy"])
    assert_same_run(RUN, "whole")


def test_a_dry_run_reports_every_file_and_caches_nothing(photos, tmp_path, capsys):
    for number in range(15):
        Path(f"photos/bad{number}.jpg").touch()
    before = contents(tmp_path)
    train.main(["--data=photos", "--dry-run", "--metric=swd", "--device=cpu"])
    output = capsys.readouterr()
    assert "4 images at 128x80 (chosen from the data" in output.err
    assert output.err.count("it is empty") == 15
    assert contents(tmp_path) == before
