"""A class is the same one through every command and call."""

import numpy as np
import pytest
import torch
from PIL import Image

import relfast
from relfast import sample
from relfast.models.architecture import Architecture
from relfast.models.sampler import Sampler
from relfast.system.errors import UserError
from relfast.system.size import Size
from tests.helpers import RUN, start


def sampler(names):
    architecture = Architecture(size=Size(16, 16), classes=len(names), generator_width=1)
    return Sampler(architecture, dict.fromkeys(names, 1))


@pytest.mark.parametrize(
    ("names", "asked", "expected"),
    [
        (sorted(map(str, range(12))), [2, "2", np.int64(2), torch.tensor(2)], "2"),
        (["1", "2", "3"], [1, "1"], "1"),
        (["001", "002", "010"], [2, "2", "002"], "002"),
        (["cat", "dog"], [1, "1", "dog"], "dog"),
        (["2019", "2020"], [1, 2020], "2020"),
        (["caf\u0065\u0301", "tea"], ["caf\u00e9"], "caf\u0065\u0301"),
    ],
)
def test_a_name_or_a_number_finds_its_class(names, asked, expected):
    assert {names[sampler(names).label(name)] for name in asked} == {expected}


def test_a_number_that_is_no_classs_is_refused():
    generator = sampler(["1", "2", "3"])
    for label in (0, "0", 4, -1):
        with pytest.raises(UserError, match="unknown class"):
            generator.sample(1, label=label)
    with pytest.raises(UserError, match="labels go from 0 to 2, and one is 3"):
        generator(torch.zeros(2, 128), torch.tensor([0, 3]))


@pytest.mark.usefixtures("data")
def test_an_animation_shows_each_seed_in_its_own_class(monkeypatch):
    start("--steps=1", "--conditional", "--noise=1")
    generator, frames = relfast.load_generator(RUN), []
    seeds = {next(generator.inputs(1, seed))[1].item(): seed for seed in range(20)}
    monkeypatch.setattr(
        Image.Image, "save", lambda first, *_, **rest: frames.extend([first, *rest["append_images"]])
    )
    sample.main(["run", "--interpolate", f"--seeds={seeds[0]},{seeds[1]}", "--device=cpu"])
    for label, frame in enumerate(frames[::30]):
        shown = torch.from_numpy(np.array(frame)).permute(2, 0, 1)[:, ::4, ::4]
        assert torch.equal(shown, generator.sample(1, seed=seeds[label])[0])
    assert len(frames) == 60
