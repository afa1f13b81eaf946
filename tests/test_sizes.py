"""Every shape of image gets a size that works, and so does every size that a message suggests."""

import re

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from relfast import models
from relfast.models.architecture import Architecture, nearest_size
from relfast.recipes import presets
from relfast.recipes.config import Config
from relfast.system.errors import UserError
from relfast.system.size import Size

ARCHS = ["standard", "dcgan", "resnet", "modulated"]
sides = st.integers(1, 70) | st.integers(1, 1100) | st.integers(1, 20_000)
sizes = st.builds(Size, sides, sides)


@given(sizes, st.sampled_from(ARCHS), st.sampled_from(["cpu", "cuda"]))
@example(Size(60, 30), "dcgan", "cpu")
@example(Size(300, 250), "dcgan", "cuda")
def test_every_shape_gets_a_default_that_the_networks_make(shape, arch, device):
    config = Config(**presets.fast(presets.Situation({"arch": arch}, torch.device(device), shape, 100)))
    Config(**presets.photos(presets.Situation({}, torch.device(device), shape, 100)))
    with torch.device("meta"):
        images = models.build_generator(config)(torch.empty(2, config.noise))
        assert models.build_critic(config)(images).shape == (2,)
    assert images.shape == (2, 3, config.size.height, config.size.width)


@given(st.builds(Size, sides | st.integers(-5, 0), sides), st.sampled_from(ARCHS))
@example(Size(300, 250), "dcgan")
def test_a_suggested_size_is_accepted(size, arch):
    try:
        Architecture(arch=arch, size=size)
    except UserError as error:
        size = Size.parse(re.search(r"nearest is (\w+)", str(error))[1])
    assert Architecture(arch=arch, size=size).size == size


@pytest.mark.parametrize("arch", ARCHS)
def test_the_nearest_size_is_near_and_is_its_own_nearest(arch):
    for size in (Size(width, height) for width in range(16, 1025, 3) for height in range(16, 1025, 7)):
        nearest = nearest_size(arch, size)
        assert nearest_size(arch, nearest) == nearest
        assert max(abs(a - b) for a, b in zip(size, nearest, strict=True)) <= max(4, min(nearest) / 8)
