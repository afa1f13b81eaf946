"""The CPU's ways to double a map to a few channels, against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from relfast.ops import doubling
from tests.helpers import TOLERANCES, assert_near


def assert_same(ours, theirs, tensors):
    tensors = [x.requires_grad_() for x in tensors]
    actual, expected = ours(*tensors), theirs(*(x.double() for x in tensors))
    assert actual.is_contiguous(memory_format=torch.channels_last)
    upstream = torch.randn_like(actual)
    results = ([y, *torch.autograd.grad(y, tensors, upstream.to(y))] for y in (actual, expected))
    for a, b in zip(*results, strict=True):
        assert_near(a, b, TOLERANCES[actual.dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("channels", "size"), [(1, (1, 5)), (3, (4, 7)), (4, (6, 2))])
def test_doubling_by_blocks_is_torchs(channels, size, dtype):
    x, weight, picture = (
        torch.randn(shape).to(dtype) for shape in ((2, 6, *size), (6, channels, 4, 4), (2, channels, *size))
    )
    assert doubling.gains(x, channels)
    assert_same(doubling.by_blocks, lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), [x, weight])
    picture = picture.contiguous(memory_format=torch.channels_last)
    assert_same(doubling.bilinear, lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [picture])
