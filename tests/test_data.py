import gzip
import hashlib
import io
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torchvision.datasets import CIFAR10

from relfast.data import demo
from relfast.data.opening import open_source
from relfast.data.prepare import prepare
from relfast.system.errors import UserError
from relfast.system.size import Size
from tests.pictures import write

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 16, 24, 3), dtype=np.uint8)


def pixels(name, labelled=False):
    source = open_source(name)
    return prepare(source, source.size, source.channels, labelled)[0]


def loaded(array, size=None, channels=None):
    np.save("images.npy", array)
    source = open_source("images.npy")
    return prepare(source, size or source.size, channels or source.channels)[0].all()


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
    assert np.array_equal(loaded(array), IMAGES)
    assert np.array_equal(loaded(array, Size(16, 16)), IMAGES[:, :, 4:20])


def reported(name):
    source = open_source(name)
    images, report = prepare(source, source.size, source.channels)
    return images.all(), " ".join(report)


def saved(array, apart):
    if not apart:
        np.save("images.npy", array)
        return "images.npy"
    Path("images").mkdir()
    for number, image in enumerate(array):
        np.save(f"images/{number}.npy", image)
    return "images"


APART = pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file each"])
# The last is a dark frame, which must not be given a white of its own.
WITH_DARK = np.concatenate([IMAGES, IMAGES[:1] // 200])


@APART
@pytest.mark.parametrize(("bits", "dtype"), [(10, "u2"), (12, ">u2"), (12, "i2"), (14, "i4"), (16, "u2")])
def test_a_sets_white_is_that_of_its_bits(bits, dtype, apart):
    images, report = reported(saved(np.rint(WITH_DARK / 255 * (2**bits - 1)).astype(dtype), apart))
    assert np.array_equal(images, WITH_DARK)
    assert f"read as {bits}-bit" in report


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.float32,
        lambda x: x / 127.5 - 1,
        lambda x: x.transpose(0, 3, 1, 2) / 255,
        lambda x: x[:, None],
    ],
)
def test_a_file_for_each_image_gives_what_one_array_does(convert):
    folder = saved(convert(WITH_DARK), apart=True)
    for name in (folder, shutil.make_archive("images", "gztar", folder)):
        images, report = reported(name)
        assert np.array_equal(images, WITH_DARK)
        assert not report


def test_array_files_that_are_not_one_image_are_skipped_and_named():
    saved(IMAGES, apart=True)
    np.save("images/many.npy", IMAGES)
    np.save("images/nan.npy", IMAGES[0] * np.nan)
    np.save("images/objects.npy", np.array([{}]))
    Path("images/cut.npy").write_bytes(Path("images/0.npy").read_bytes()[:200])
    write("images/preview.png")
    images, report = reported("images")
    assert np.array_equal(images, IMAGES)
    assert (report.count("skipped"), "1 .png" in report, "[6, 16, 24, 3]" in report) == (4, True, True)


def test_arrays_beside_pictures_are_not_the_images():
    saved(IMAGES, apart=True)
    for number in range(6):
        write(f"images/{number}.png")
    assert reported("images")[1] == "not images: 6 .npy"


@APART
@pytest.mark.parametrize("channels", [2, 4])
def test_the_report_says_that_a_last_channel_is_taken_as_transparency(channels, apart):
    array = np.concatenate([IMAGES[..., : channels - 1], IMAGES[..., :1] // 2], 3)
    assert f"the last of the {channels} channels is taken as transparency" in reported(saved(array, apart))[1]


@APART
@pytest.mark.parametrize(("white", "opaque", "dtype"), [(255, 1, "u1"), (255, 1, "f4"), (4095, 65535, "u2")])
def test_an_alpha_channel_has_a_range_of_its_own(white, opaque, dtype, apart):
    mask = IMAGES[..., :1] > 99
    array = np.concatenate([np.rint(IMAGES / 255 * white), mask * opaque], 3).astype(dtype)
    assert np.array_equal(reported(saved(array, apart))[0], np.where(mask, IMAGES, 255))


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
        assert np.array_equal(pixels(name).all(), IMAGES)
    with pytest.raises(UserError, match="x_train, x_test"):
        open_source("two.npz")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
def test_a_damaged_file_is_refused_wherever_it_is_cut(name, save):
    save(buffer := io.BytesIO(), IMAGES)
    for length in (0, 3, 9, 60, 200, len(buffer.getvalue()) - 30):
        Path(name).write_bytes(buffer.getvalue()[:length])
        with pytest.raises(UserError, match=f"cannot read .*{name}"):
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
    for name in ("cifar10", str(folder), str(folder.parent)):
        assert np.array_equal(pixels(name).all(), planes.transpose(0, 2, 3, 1))
    (folder / "batch").write_bytes(batch + b" ")
    with pytest.raises(UserError, match="not the published ones"):
        open_source(str(folder))


@pytest.mark.parametrize(("name", "inner"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_the_mnist_sets_are_read_from_the_cache_or_from_a_folder(tmp_path, name, inner):
    raw, grey, labels = (
        tmp_path / "cache/relfast/datasets" / inner / "raw",
        IMAGES[..., 0],
        np.uint8([3, 1] * 3),
    )
    raw.mkdir(parents=True)
    Path("packed").mkdir()
    for kind, array in (("images-idx3", grey), ("labels-idx1", labels)):
        data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        Path(f"packed/train-{kind}-ubyte.gz").write_bytes(gzip.compress(data))
        for part in ("train", "t10k"):
            (raw / f"{part}-{kind}-ubyte").write_bytes(data)
    for place in (name, "packed", str(raw.parent)):
        images = pixels(place, labelled=True)
        assert np.array_equal(images.all(), grey[..., None])
        assert (images.classes, images.labels.tolist()) == ({"1": 3, "3": 3}, [1, 0] * 3)


@pytest.mark.parametrize(
    "labels", [[5, 7] * 3, [[5], [7]] * 3, [5.0, 7.0] * 3, [[1, 0], [0, 1]] * 3, ["a", "b"] * 3], ids=str
)
def test_labels_as_people_save_them_give_the_same_classes(labels):
    np.savez("set.npz", images=IMAGES, labels=labels)
    assert pixels("set.npz", labelled=True).labels.tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({}, "no array named 'labels'"),
        ({"labels": [0, 1]}, "Each image needs one"),
        ({"labels": [4] * 6}, "2 to"),
    ],
)
def test_labels_that_do_not_fit_matter_only_to_a_conditional_run(extra, cause):
    np.savez("set.npz", images=IMAGES, **extra)
    assert pixels("set.npz").count == 6
    with pytest.raises(UserError, match=cause):
        pixels("set.npz", labelled=True)


@pytest.mark.parametrize("size", [Size(32, 32), Size(64, 48)])
def test_the_demo_sets_modes_can_be_told_apart_and_counted(size):
    images = demo.draw(size, 480)
    modes = np.arange(480) % len(demo.MODES)
    assert np.array_equal(demo.classify(images), modes)
    assert demo.covered_modes(images) == 24
    assert demo.covered_modes(images[modes >= 5]) == 19
    assert demo.covered_modes(np.random.default_rng(0).integers(0, 256, images.shape, dtype=np.uint8)) == 0
    assert demo.covered_modes(np.zeros_like(images)) == 0
