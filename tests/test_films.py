"""Films of a generator, and of a run's grids."""

from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import relfast
from relfast import sample
from relfast.models import noise_paths
from relfast.runs import films
from tests.helpers import RUN, error_of, start

pytestmark = pytest.mark.usefixtures("data")
COLOURS = [(220, 30, 30), (30, 200, 60), (40, 50, 230)]


def played(name):
    """The frames as a player shows them, and their rate."""
    with open(name, "rb") as file, av.open(file) as container:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]
        return frames, container.streams.video[0].average_rate


@pytest.mark.parametrize("name", ["a.mp4", "pipe:1 -y %d.MP4"])
def test_an_mp4_keeps_its_colours_at_an_odd_size_and_under_any_name(name):
    films.save(Path(name), (Image.new("RGB", (33, 21), colour) for colour in COLOURS), 3, 12.5, "signed")
    frames, rate = played(name)
    assert rate == 12.5
    assert np.abs(np.array(frames) - np.array(COLOURS)[:, None, None]).max() <= 4
    with open(name, "rb") as file, av.open(file) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.colorspace) == ("h264", "yuv420p", 1)


def test_a_film_has_the_frames_rate_and_scale_that_were_asked_and_passes_through_given_noises():
    start("--steps=2")
    generator = relfast.load_generator(RUN)
    np.save("noise.npy", generator.noise(3, seed=9))
    flags = ["run", "--interpolate", "--noise=noise.npy", "--frames=12", "--scale=8"]
    sample.main([*flags, "--fps=24", "--out=new/a.mp4"])
    frames, rate = played("new/a.mp4")
    assert (len(frames), rate, frames[0].shape) == (12, 24, (128, 128, 3))
    stops = generator.sample(3, seed=9).permute(0, 2, 3, 1).numpy()
    errors = np.abs(np.array(frames)[:, None, 4::8, 4::8] - stops).mean((2, 3, 4))
    assert errors.argmin(0).tolist() == [0, 4, 8]

    sample.main([*flags, "--fps=30", "--out=a.gif"])
    with Image.open("a.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 400


def test_an_mp4_of_small_pictures_is_enlarged_by_default():
    start("--steps=1")
    sample.main(["run", "--interpolate", "--frames=1", "--out=a.mp4"])
    assert 512 <= len(played("a.mp4")[0][0]) < 600


@pytest.mark.parametrize("mode", ["--interpolate", "--timelapse"])
def test_a_gif_that_would_not_fit_in_memory_is_made_smaller_by_default(monkeypatch, mode):
    start("--steps=1", "--size=64")
    monkeypatch.setattr(films, "_MOST_HELD_PIXELS", 30_000)
    sample.main(["run", mode, "--frames=1", "--out=a.gif"])
    assert 64 <= Image.open("a.gif").width < 30_000**0.5


def test_the_noise_keeps_its_length_between_two_that_are_alike():
    start, end = torch.randn(2, 5, 128) + 3 * torch.randn(5, 128)
    halfway = noise_paths.between(start, end, 0.5)
    torch.testing.assert_close(halfway.norm(dim=1), (start.norm(dim=1) + end.norm(dim=1)) / 2)


def test_a_timelapse_shows_the_runs_grids_in_order_and_ends_on_the_last():
    start("--steps=1")
    for step, colour in zip((1, 20, 10_000_000), COLOURS, strict=True):
        Image.new("RGB", (64, 64), colour).save(RUN / f"samples/{step:07}.png")
    (RUN / "samples/mine.png").write_text("mine")
    sample.main(["run", "--timelapse", "--frames=6", "--scale=2", "--out=a.mp4"])
    frames = np.array(played("a.mp4")[0])
    assert frames.shape[2] == 128
    assert np.abs(frames[:, 80, 64] - np.array(COLOURS)[[0, 1, 2, 2, 2, 2]]).max() <= 4
    assert np.abs(frames[0, :16] - frames[2, :16]).max() > 100  # The step's number.


def test_bad_input_gets_one_line_and_no_film(capsys, monkeypatch):
    start("--steps=2")
    (RUN / "samples/0000001.png").write_bytes((RUN / "latest.png").read_bytes()[:200])
    for flags, message in [
        ("--out a.mp4", "Add --interpolate or --timelapse"),
        ("--fps 10", "are for a film"),
        ("--interpolate --frames 0", "--frames must be at least 1"),
        ("--interpolate --frames 999999 --out a.mp4", "--frames must be from 1 to 100,000"),
        ("--interpolate --frames 90000 --out a.gif", "write an .mp4"),
        ("--interpolate --fps nan", "--fps must be"),
        ("--interpolate --fps 60 --out a.gif", "to 50"),
        ("--interpolate --scale 0", "--scale must be"),
        ("--interpolate --scale 64 --count 81", "Lower --scale"),
        ("--timelapse --scale 64", "Lower --scale"),
        ("--timelapse --seeds 1", "cannot be chosen"),
        ("--timelapse --out a.mp4", "0000001.png cannot be read"),
        ("--scale 2 --out folder/", "takes no --scale"),
    ]:
        assert message in error_of(sample.main, ["run", *flags.split()], capsys), flags
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install av" in error_of(sample.main, ["run", "--interpolate", "--out=a.mp4"], capsys)
    assert not [*Path().glob("a.*"), *RUN.glob("*.gif*")]
