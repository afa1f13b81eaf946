"""Preparing a folder, beside one epoch of torchvision's ImageFolder; and the loaders."""

import itertools
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from relfast.data import loaders
from relfast.data.opening import open_source
from relfast.data.order import Order
from relfast.data.prepare import prepare
from relfast.system import hardware
from relfast.system.size import Size

# Files, their size and suffix, and the size to train at.
FOLDERS = {
    "12 MP JPEG to 256": (24, (4000, 3000), "jpg", 256),
    "12 MP JPEG to 1024": (24, (4000, 3000), "jpg", 1024),
    "256 px JPEG to 64": (2000, (256, 256), "jpg", 64),
    "32 px PNG": (10_000, (32, 32), "png", 32),
}


def photo_like(size):
    """Detail at every scale, so that a 12 MP JPEG takes about 4 MB, as a camera's does."""
    stream, total = np.random.default_rng(0), 0
    for shrink, depth in ((64, 150), (8, 60), (2, 25), (1, 12)):
        noise = stream.integers(0, depth, (max(2, size[1] // shrink), max(2, size[0] // shrink), 3), np.uint8)
        total = total + np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
    return Image.fromarray(total)


def fill(folder, count, size, suffix):
    (folder / "class").mkdir(parents=True)
    photo_like(size).save(first := folder / f"class/0.{suffix}", quality=92)
    for number in range(1, count):
        shutil.copy(first, first.with_stem(str(number)))
    return str(folder)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def image_folder(folder, side, batch, **options):
    steps = [transforms.Resize(side), transforms.CenterCrop(side), transforms.PILToTensor()]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    if sys.platform == "linux":  # Python's default would have each worker import torch, which takes seconds.
        options["multiprocessing_context"] = "fork"
    return torch.utils.data.DataLoader(images, batch, num_workers=hardware.cores(), **options)


@pytest.mark.parametrize("case", FOLDERS)
def test_preparing(race, tmp_path, case):
    *contents, side = FOLDERS[case]
    folder = fill(tmp_path / "photos", *contents)

    def cold():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        prepare(open_source(folder), Size(side, side), 3)

    # Its batches are small enough to keep every worker busy to the end.
    batch = min(128, contents[0] // (4 * hardware.cores()))
    race(
        "Preparing a folder",
        case,
        {"relfast": cold, "ImageFolder": lambda: list(map(len, image_folder(folder, side, batch)))},
    )


@pytest.mark.parametrize("loader", ["resident", "cache", "dali"])
def test_loading(race, tmp_path, device, loader):
    if loader == "dali" and not loaders.has_dali():
        pytest.skip("DALI is not installed")
    *contents, side = FOLDERS["256 px JPEG to 64"]
    folder = fill(tmp_path / "photos", *contents)
    images, _ = prepare(open_source(folder), Size(side, side), 3, keep_pixels=loader != "dali")
    feed, steps = loaders.create(loader, images, Order(0, images.count, 1, 50), device), itertools.count()
    theirs = image_folder(folder, side, 50, shuffle=True, persistent_workers=True)

    def ours():
        for _ in range(len(theirs)):
            feed.seek(next(steps))
            feed.next()

    contestants = {"relfast": ours, "ImageFolder": lambda: [batch.to(device).shape for batch, _ in theirs]}
    race("An epoch of 2,000 JPEGs, from 256 to 64 px", loader, contestants)
