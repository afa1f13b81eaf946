"""Truncation gives typical pictures, and not faded ones."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import relfast
from relfast import export
from relfast.models.architecture import Architecture
from relfast.models.sampler import Sampler
from relfast.system.size import Size

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


def untrained(network=None, **settings):
    sampler = Sampler(Architecture(size=Size(16, 16), generator_width=8, **settings), network=network)
    sampler.adopt({})
    return sampler


def contrast(images):
    return images.float().std((2, 3)).mean()


def variety(images):
    return images.float().std(0).mean()


def assert_typical_and_not_faded(generator):
    label = 0 if generator.classes else None
    whole, truncated, one = (generator.sample(64, label=label, truncation=x) for x in (1, 0.3, 0))
    assert contrast(truncated) >= 0.8 * contrast(whole)
    assert variety(one) < 0.05 * variety(whole) < variety(truncated) < 0.7 * variety(whole)


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize("arch", ["standard", "dcgan", "resnet", "modulated"])
def test_it_keeps_the_contrast_and_lowers_the_variety(arch, classes):
    assert_typical_and_not_faded(untrained(arch=arch, classes=classes))


@pytest.mark.parametrize("released", FIXTURES, ids=lambda path: path.name)
def test_it_does_so_for_released_runs(released):
    assert_typical_and_not_faded(relfast.load_generator(released / "run"))


def test_it_does_so_for_a_linear_network_whose_contrast_is_its_noises_length():
    linear = nn.Sequential(nn.Linear(128, 3 * 16 * 16, bias=False), nn.Unflatten(1, (3, 16, 16)))
    assert_typical_and_not_faded(untrained(linear, own_generator="on"))


def test_a_seeds_noise_is_numpys_and_truncation_1_leaves_it_alone():
    generator = untrained()
    expected = torch.from_numpy(np.random.default_rng(7).standard_normal((3, 128), np.float32))
    assert torch.equal(generator.noise(3, seed=7), expected)
    assert torch.equal(generator.truncate(expected, 1), expected)
    assert torch.equal(generator.sample(3, seed=7), generator.draw(expected))


def test_the_typical_picture_follows_the_weights():
    generator, other = untrained(), untrained()
    generator.sample(1, truncation=0)
    generator.adopt(other.network.state_dict())
    assert torch.equal(generator.sample(1, truncation=0), other.sample(1, truncation=0))


@pytest.mark.parametrize("name", ["format-1", "format-1-fast-conditional"])
def test_an_onnx_file_is_truncated_as_python_is_and_takes_the_same_inputs(name):
    run = FIXTURES[0].with_name(name) / "run"
    export.main([str(run), "--truncation=0.3", "--out=a.onnx"])
    generator = relfast.load_generator(run)
    ((noise, labels),) = generator.inputs(9, seed=2)
    inputs = {"noise": noise.numpy()} | ({"labels": labels.numpy()} if generator.classes else {})
    (images,) = onnxruntime.InferenceSession("a.onnx").run(None, inputs)
    assert np.abs((images + 1) * 127.5 - generator.sample(9, seed=2, truncation=0.3).numpy()).max() < 0.6
