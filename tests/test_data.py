import hashlib
import io
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10

from relfast.data import demo
from relfast.data.resident import Resident
from relfast.data.sources import open_source
from relfast.errors import UserError
from relfast.settings import Size

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 16, 24, 3), dtype=np.uint8)


def loaded(array, size=None, channels=None):
    np.save("images.npy", array)
    source = open_source("images.npy")
    return source.images(size or source.size, channels or source.channels)


@pytest.mark.parametrize(
    "array",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        np.asfortranarray(IMAGES),
        IMAGES / 255,
        (IMAGES / 255).astype(np.float16),
        (IMAGES / 127.5 - 1).astype(">f4"),
        IMAGES.astype(np.float32),
        IMAGES.astype(np.int64),
        IMAGES.astype(np.uint16) * 257,
        np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], 3),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_as_people_save_them_give_the_same_images(array):
    images = loaded(array)
    assert np.array_equal(images, IMAGES)
    assert images.flags.c_contiguous
    assert images.flags.writeable


def test_grey_binary_and_transparent_images():
    assert np.array_equal(loaded(IMAGES[..., 0]), IMAGES[..., :1])
    assert np.array_equal(loaded(IMAGES[..., 0], channels=3), IMAGES[..., [0, 0, 0]])
    assert np.array_equal(loaded(IMAGES > 99), (IMAGES > 99) * 255)
    assert (loaded(np.concatenate([IMAGES, np.zeros_like(IMAGES[..., :1])], 3)) == 255).all()


def test_other_sizes_are_cropped_about_the_centre_and_antialiased():
    assert np.array_equal(loaded(IMAGES, Size(16, 16)), IMAGES[:, :, 4:20])
    stripes = np.tile(np.uint8([0, 255]), (2, 96, 48))
    assert np.abs(loaded(stripes, Size(32, 32))[:, :, 2:-2] - 127.5).max() < 3


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (IMAGES[0], "shape"),
        (IMAGES.reshape(6, -1), "shape"),
        (np.zeros((6, 8, 16, 16)), "shape"),
        (IMAGES[:0], "no images"),
        (IMAGES / 64 - 2, "from -2 to"),
        (IMAGES / 255 - 0.02, "unclear"),
        (np.full((2, 16, 16), np.nan), "NaN"),
        (np.full((2, 16, 16), "a"), "not numbers"),
        (np.array([{}, []], dtype=object), "not an array of numbers"),
    ],
)
def test_an_unclear_array_is_refused_by_name(array, cause):
    with pytest.raises(UserError, match=rf"images\.npy.*{cause}"):
        loaded(array)


def test_an_npz_gives_its_images_or_lists_what_it_has():
    np.savez("named.npz", labels=np.arange(6), images=IMAGES)
    np.savez_compressed("only.npz", IMAGES)
    np.savez("two.npz", x_train=IMAGES, x_test=IMAGES)
    for name in ("named.npz", "only.npz"):
        assert np.array_equal(open_source(name).images(Size(24, 16), 3), IMAGES)
    with pytest.raises(UserError, match="x_train, x_test"):
        open_source("two.npz")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
def test_a_damaged_file_is_refused_wherever_it_is_cut(name, save):
    save(buffer := io.BytesIO(), IMAGES)
    for length in (0, 3, 9, 60, 200, len(buffer.getvalue()) - 30):
        Path(name).write_bytes(buffer.getvalue()[:length])
        with pytest.raises(UserError, match=f"cannot read {name}"):
            open_source(name)


def test_an_archive_larger_than_memory_is_refused_unread(monkeypatch):
    np.savez_compressed("large.npz", images=IMAGES)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=IMAGES.nbytes - 1))
    with pytest.raises(UserError, match=r"large\.npz unpacks to more"):
        open_source("large.npz")


def test_a_pickle_is_never_run():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    Path("trap.npy").write_bytes(pickle.dumps(Trap()))
    np.savez("trap.npz", images=np.array([Trap()]))
    for name in ("trap.npy", "trap.npz"):
        with pytest.raises(UserError, match="not an array of numbers"):
            open_source(name)
    assert not Path("ran").exists()


def test_cifar10_comes_through_torchvision_and_is_not_fetched_offline(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="RELFAST_OFFLINE"):
        open_source("cifar10")
    folder = tmp_path / "cache/relfast/datasets/cifar-10-batches-py"
    folder.mkdir(parents=True)
    planes = np.random.default_rng(0).integers(0, 256, (5, 3, 32, 32), dtype=np.uint8)
    batch = pickle.dumps({"data": planes.reshape(5, -1), "labels": [0] * 5, "label_names": ["plane"]})
    (folder / "batch").write_bytes(batch)
    md5 = hashlib.md5(batch).hexdigest()
    monkeypatch.setattr(CIFAR10, "train_list", [["batch", md5]])
    monkeypatch.setattr(CIFAR10, "test_list", [])
    monkeypatch.setattr(CIFAR10, "meta", {"filename": "batch", "key": "label_names", "md5": md5})
    assert np.array_equal(open_source("cifar10").images(Size(32, 32), 3), planes.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(("count", "per_step"), [(50, 8), (3, 8), (1, 4)])
def test_each_epoch_shows_every_image_once_and_a_restart_keeps_the_order(device, count, per_step):
    images = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)

    def shown(steps):
        loader = Resident(images, per_step, seed=3, device=device)
        return torch.cat([loader.seek(step) or loader.next().flatten() for step in steps]).cpu()

    epochs = shown(range(300)).view(-1, count)
    assert (epochs.sort().values == torch.arange(count)).all()
    assert len(epochs.unique(dim=0)) >= min(count, len(epochs))
    assert torch.equal(shown(range(7, 300)), epochs.flatten()[7 * per_step :])


@pytest.mark.parametrize("size", [Size(32, 32), Size(64, 48)])
def test_the_demo_sets_modes_can_be_told_apart_and_counted(size):
    images = demo.draw(size, 480)
    modes = np.arange(480) % len(demo.MODES)
    assert np.array_equal(demo.classify(images), modes)
    assert demo.covered_modes(images) == 24
    assert demo.covered_modes(images[modes >= 5]) == 19
    assert demo.covered_modes(np.random.default_rng(0).integers(0, 256, images.shape, dtype=np.uint8)) == 0
    assert demo.covered_modes(np.zeros_like(images)) == 0
