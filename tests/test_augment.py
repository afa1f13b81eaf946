"""The fused augmentation. tests/test_recipe.py holds its reference to DiffAugment's definition."""

import itertools

import pytest
import torch

from relfast.ops import augment, extension, plain_augment
from relfast.ops.plain_augment import KINDS
from tests.helpers import TOLERANCES, assert_near

SHAPES = [(2, 1, 9, 20), (5, 3, 44, 52), (3, 4, 16, 12)]


def assert_matches_reference(shape, dtype, device, kinds=KINDS):
    uniforms, pixels = torch.rand(shape[0], 15), torch.randint(256, shape, dtype=torch.uint8)
    uniforms[0, 3:7], uniforms[1, 3:7] = 0, 1 - 2**-24  # The furthest shifts and holes.
    images, upstream = torch.randn(2, *shape).to(dtype)
    results = []
    for op, on, precision in ((augment, device, dtype), (plain_augment, "cpu", torch.float64)):
        x = images.to(on, precision, copy=True).requires_grad_()
        reals = op.augmented(pixels.to(on), uniforms.to(on), kinds, precision, flips=True)
        fakes = op.augmented(x, uniforms.to(on), kinds, precision, first=3)
        assert reals.dtype == fakes.dtype == precision
        results.append([reals, fakes, *torch.autograd.grad(fakes, x, upstream.to(x))])
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_choice_of_kinds_matches_the_reference(shape, dtype, device):
    assert extension.available(device.type)
    for count in range(len(KINDS) + 1):
        for kinds in itertools.combinations(KINDS, count):
            assert_matches_reference(shape, dtype, device, kinds)


def test_the_op_keeps_to_its_schema_and_its_fake(device):
    assert extension.available(device.type)
    pixels, uniforms = torch.randn(2, 8, 6, 3, device=device), torch.rand(2, 7, device=device)
    inputs = pixels, uniforms, torch.float32, False, 0, False, True, 1, 4, 1, 3
    torch.library.opcheck(extension.augment, inputs, test_utils=["test_schema", "test_faketensor"])
    with pytest.raises(RuntimeError, match="too few uniform numbers"):
        extension.augment(pixels, uniforms[:1], *inputs[2:])
