"""From photos to noise, and from noise to pictures."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import relfast
from relfast import project, sample
from relfast.models.architecture import Architecture
from relfast.models.projection import Projector
from relfast.models.sampler import Sampler
from relfast.runs import generator_file
from relfast.system.size import Size
from tests.helpers import error_of
from tests.pictures import photo, turned, write

RUN = "generator.safetensors"


def generator(**settings):
    """Untrained, but with pictures that differ from each other as much as photos do."""
    sampler = Sampler(Architecture(arch="dcgan", size=Size(16, 16), noise=8, generator_width=16, **settings))
    sampler.network[-2].weight.mul_(6)
    for_classes = sampler.network[0].weight[8:]
    for_classes.mul_(3)
    sampler.adopt({})
    generator_file.save(Path(RUN), sampler)
    return sampler


def pixels(*paths):
    return np.stack([np.asarray(Image.open(path), float) for path in paths])


@pytest.mark.parametrize("settings", [{}, {"classes": 3}, {"channels": 1}], ids=str)
def test_a_folder_of_the_generators_own_pictures_is_found_and_drawn_again(settings, capsys):
    generator(**settings)
    sample.main([RUN, "--count=3", "--seed=4", "--out=own"])
    project.main([RUN, "own", "--out=found.npy"])
    sample.main([RUN, "--noise=found.npy", "--out=found/"])
    own, found = (pixels(*sorted(Path(name).iterdir())) for name in ("own", "found"))
    assert np.sqrt(np.square(own - found).reshape(3, -1).mean(1)).max() < 8
    assert np.sqrt(np.square(own[0] - own[1]).mean()) > 30
    assert np.load("found.npy").shape == (3, 9 if "classes" in settings else 8)
    assert "Row 2: 'seed4-000002.png' is" in capsys.readouterr().out

    sheet = np.asarray(Image.open("found-matches.png").convert("L" if "channels" in settings else "RGB"))
    assert np.array_equal(sheet[40:136:6, 2:98:6], own[0])
    assert np.array_equal(sheet[40:136:6, 100:196:6], found[0])


def test_photos_are_read_as_a_runs_images_are_and_their_names_stay_text(capsys):
    generator()
    write("upright.png", photo(96, 64))
    write("odd/[red]\x1b猫.png", photo(96, 64).transpose(Image.Transpose.ROTATE_90), exif=turned(6))
    Path("odd/cut.jpg").write_bytes(b"\xff\xd8\xff")
    project.main([RUN, "upright.png", "odd", "--steps=10"])
    first, second = np.load("found.npy")
    printed = capsys.readouterr()
    np.testing.assert_allclose(first, second, atol=0.1)
    assert r"Row 1: '[red]\x1b猫.png'" in printed.out
    assert "odd: skipped 'cut.jpg'" in printed.err


def test_ctrl_c_keeps_the_photos_that_are_done(monkeypatch):
    generator()
    write("a.png")
    searches = iter([Projector.search, lambda *_: signal.raise_signal(signal.SIGINT)])
    monkeypatch.setattr(Projector, "search", lambda *args: next(searches)(*args))
    with pytest.raises(KeyboardInterrupt):
        project.main([RUN, "a.png", "a.png", "--steps=2"])
    assert np.load("found.npy").shape == (1, 8)


def test_noise_from_python_draws_that_seeds_picture():
    generator(classes=2)
    loaded = relfast.load_generator(RUN)
    np.save("one.npy", loaded.noise(seed=5)[0].double())
    sample.main([RUN, "--noise=one.npy", "--class=1", "--truncation=0.5", "--out=drawn/"])
    drawn = torch.from_numpy(pixels("drawn/row000000.png")).permute(0, 3, 1, 2)
    assert torch.equal(drawn, loaded.sample(1, seed=5, label=1, truncation=0.5).double())


def test_bad_input_gets_one_line_and_nothing_is_written(capsys):
    generator(classes=2)
    write("a.png")
    write("mine-matches.png")
    Path("notes.txt").write_text("mine")
    Path("empty.npy").touch()
    np.savez("many.npz", np.zeros((1, 8)))
    np.save("objects.npy", np.array([{}]))
    arrays = {"short": np.zeros((1, 5)), "nan": np.full((1, 9), np.nan), "none": np.zeros((0, 9))}
    for name, array in (arrays | {"plain": np.zeros((2, 8)), "label": np.full((1, 9), 2)}).items():
        np.save(name, array)
    before = set(Path().iterdir())
    for main, flags, message in [
        (project.main, "b.png", "b.png: no such file"),
        (project.main, "notes.txt", "no images that can be read"),
        (project.main, "a.png --steps 0", "--steps must be"),
        (project.main, "a.png --out a.png", "must end in .npy"),
        (project.main, "a.png --out .", "must end in .npy"),
        (project.main, "a.png --out plain.npy", "--overwrite"),
        (project.main, "a.png --out mine.npy", "mine-matches.png exists"),
        (sample.main, "--noise nowhere.npy", "No such file"),
        (sample.main, "--noise empty.npy", "not a .npy file"),
        (sample.main, "--noise many.npz", "not a .npy file"),
        (sample.main, "--noise objects.npy", "not a .npy file"),
        (sample.main, "--noise short.npy", "takes rows of 8 numbers"),
        (sample.main, "--noise nan.npy", "holds NaN"),
        (sample.main, "--noise none.npy", "has 0 rows"),
        (sample.main, "--noise plain.npy", "Add --class"),
        (sample.main, "--noise label.npy", "labels, from 0 to 1"),
        (sample.main, "--noise plain.npy --count 2", "takes no --count"),
    ]:
        assert message in error_of(main, [RUN, *flags.split()], capsys), flags
    assert set(Path().iterdir()) == before
