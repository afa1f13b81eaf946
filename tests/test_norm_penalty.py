import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relfast
from relfast import reference
from relfast.ops import extension
from tests.helpers import TOLERANCES, assert_near
from tests.test_losses import value_and_gradients


def assert_matches_reference(g, target):
    value, gradient = value_and_gradients(lambda x: relfast.gradient_norm_penalty(x, target), g)
    expected = value_and_gradients(lambda x: reference.gradient_norm_penalty(x, target), g.double())
    arithmetic = TOLERANCES[value.dtype]
    assert value.dtype == torch.promote_types(g.dtype, torch.float32)
    assert_near(value, expected[0], arithmetic, floor=arithmetic * target)
    finest = torch.finfo(g.dtype).smallest_normal * torch.finfo(g.dtype).eps
    assert_near(gradient, expected[1], TOLERANCES[g.dtype], floor=arithmetic * target + finest)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(1,), (2, 3), (33, 3, 17, 19), (2, 1_100_003), (3001, 5)], ids=str)
def test_every_kernel_matches_the_reference(device, dtype, shape):
    assert extension.available(device.type)
    for target in (1.0, 0.0):
        assert_matches_reference(torch.randn(shape, device=device).to(dtype), target)


@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    dtype=st.sampled_from(list(TOLERANCES)),
    scale=st.sampled_from([1e-4, 1, 1e3]),
    target=st.sampled_from([0, 1, 750]),
    data=st.data(),
)
def test_any_layout_matches_the_reference(device, shape, dtype, scale, target, data):
    g = (scale * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    g = g.permute(data.draw(st.permutations(range(len(shape)))))
    assert_matches_reference(g[..., :: data.draw(st.integers(1, 2))], target)


@pytest.mark.parametrize("ops", [relfast, reference])
def test_a_zero_gradient_has_penalty_1_and_gradient_0(ops, device):
    value, gradient = value_and_gradients(ops.gradient_norm_penalty, torch.zeros(3, 4, device=device))
    assert value.item() == pytest.approx(1)
    assert not gradient.any()


def test_half_precision_squares_do_not_overflow(device):
    g = torch.full((1, 4), 30_000, dtype=torch.float16, device=device)
    assert relfast.gradient_norm_penalty(g, target=0).item() == pytest.approx(3.6e9)


@pytest.mark.parametrize("target", [0, 1])
def test_first_and_second_derivatives_are_right(device, target):
    g = torch.randn(3, 2, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: relfast.gradient_norm_penalty(x, target), g)
    assert torch.autograd.gradgradcheck(lambda x: relfast.gradient_norm_penalty(x, target), g)


def test_opcheck(device):
    assert extension.available(device.type)
    g = torch.randn(3, 5, 2, device=device).half()
    torch.library.opcheck(extension.norm_penalty, (g, 1.0))
    penalty, norms = extension.norm_penalty(g, 1.0)
    torch.library.opcheck(extension.norm_penalty_backward, (torch.ones_like(penalty), norms, g, 1.0))


@pytest.mark.parametrize("g", [torch.ones(0, 3), torch.ones(()), torch.ones(2, dtype=torch.int32)])
def test_bad_gradients_are_refused(g):
    with pytest.raises(ValueError, match="gradients"):
        relfast.gradient_norm_penalty(g)
