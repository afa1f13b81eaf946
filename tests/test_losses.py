"""The fused losses against the reference in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relfast
from relfast import reference
from relfast.losses.names import LOSSES
from relfast.ops import extension
from tests.helpers import FUSED_LOSSES, TOLERANCES, assert_near

ROLES = ["discriminator_loss", "generator_loss"]


def value_and_gradients(function, *inputs, upstream=-1.7):
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    return value.detach(), *torch.autograd.grad(value * upstream, inputs, materialize_grads=True)


def assert_matches_reference(role, real, fake, name, **options):
    actual = value_and_gradients(lambda r, f: getattr(relfast, role)(r, f, name, **options), real, fake)
    wide = real.double(), fake.double()
    expected = value_and_gradients(lambda r, f: getattr(reference, role)(r, f, name, **options), *wide)
    arithmetic = TOLERANCES[torch.promote_types(real.dtype, torch.float32)]
    # Subtracting logits loses digits in proportion to their size.
    magnitude = max(1, *(x.abs().max().item() for x in wide))
    assert_near(actual[0], expected[0], arithmetic, floor=arithmetic * magnitude)
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        finest = torch.finfo(real.dtype).smallest_normal * torch.finfo(real.dtype).eps
        assert ours.dtype == real.dtype
        assert_near(
            ours, theirs, TOLERANCES[real.dtype], floor=arithmetic * magnitude / ours.numel() + finest
        )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FUSED_LOSSES)
def test_every_kernel_matches_the_reference(device, name, dtype):
    assert extension.available(device.type)
    for size in (1, 33, 4095, 4097, 70_001):
        real, fake = (3 * torch.randn(2, size, device=device) + 0.5).to(dtype)
        for role in ROLES:
            assert_matches_reference(role, real + 1, fake, name)
            assert_matches_reference(role, real + 1, fake, name, weight=0.5)


@st.composite
def cases(draw):
    name, role = draw(st.sampled_from(FUSED_LOSSES)), draw(st.sampled_from(ROLES))
    family, form = LOSSES[name]
    dtype = draw(st.sampled_from(list(TOLERANCES)))
    tail = draw(st.sampled_from([(), (1,), (1, 5, 7), (3, 41)]))
    sizes = [draw(st.integers(1, 40))]
    sizes.append(sizes[0] if form == "paired" else draw(st.integers(1, 40)))
    scale = draw(st.sampled_from([1e-4, 1, 30, 1e3] + ([1e15] if dtype != torch.float16 else [])))
    stream = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    layout = draw(
        st.sampled_from([lambda x: x[::2], lambda x: x[::2].clone(), lambda x: x[:1].expand_as(x[::2])])
    )
    logits = [layout((scale * torch.randn(2 * size, *tail, generator=stream)).to(dtype)) for size in sizes]
    options = {"weight": draw(st.sampled_from([1, 0.5] if form == "paired" else [1, (0, 1), (0.3, 2)]))}
    if form == "average":
        options["mean"] = draw(st.sampled_from(["overall", "detached", "position", lambda x: x.amax()]))
    if family in ("sgan", "lsgan"):
        options["labels"] = draw(st.sampled_from([None, (0.9, 0), (0, 1)]))
    if role == "generator_loss":
        options["saturating"] = draw(st.booleans())
    return role, logits, name, options


@given(case=cases())
def test_any_shape_stride_dtype_scale_and_option_matches_the_reference(device, case):
    role, (real, fake), name, options = case
    assert_matches_reference(role, real.to(device), fake.to(device), name, **options)


def test_softplus_and_its_slope_are_right_to_float32_over_their_whole_range(device):
    for y in torch.linspace(-86, 90, 705).tolist():
        fake = torch.tensor([y], device=device)
        value, slope = value_and_gradients(
            lambda f: relfast.discriminator_loss(0 * f, f, "rsgan"), fake, upstream=1
        )
        assert_near(value, torch.logaddexp(fake.double(), torch.zeros_like(fake).double())[0], 5e-7)
        assert_near(slope, fake.double().sigmoid(), 5e-7)


def test_a_mean_that_fits_float32_is_finite_though_its_sum_does_not(device):
    logits = torch.full((5000,), 1e36, device=device)
    assert relfast.discriminator_loss(-logits, logits, "rasgan").item() == pytest.approx(4e36, rel=1e-5)


@pytest.mark.parametrize("name", FUSED_LOSSES)
def test_nan_is_not_hidden(device, name):
    real, fake = torch.randn(2, 50, device=device)
    fake[7] = torch.nan
    assert relfast.discriminator_loss(real, fake, name).isnan()


def test_fifty_million_logits_keep_float32_accuracy(device):
    real = torch.full((50_000_000,), 1.0, dtype=torch.bfloat16, device=device)
    assert relfast.discriminator_loss(real, real[:3] - 1, "rasgan").item() == pytest.approx(
        0.626523, rel=1e-5
    )


def test_autocast_changes_nothing(device):
    real, fake = torch.randn(2, 9, 2, device=device).bfloat16()

    def total(r, f):
        return (
            relfast.discriminator_loss(r, f) + relfast.generator_loss(r, f) + relfast.gradient_norm_penalty(f)
        )

    with torch.autocast(device.type, torch.bfloat16):
        inside = value_and_gradients(total, real, fake)
    torch.testing.assert_close(inside, value_and_gradients(total, real, fake), rtol=0, atol=0)


def test_mixed_dtypes_are_promoted(device):
    real, fake = torch.randn(2, 9, device=device)
    expected = reference.discriminator_loss(real.bfloat16().double(), fake.double())
    assert_near(relfast.discriminator_loss(real.bfloat16(), fake), expected, 1e-6)


def test_a_loss_scale_is_applied_before_float16_can_underflow(device):
    real, fake = torch.zeros(2, 2**20, dtype=torch.float16, device=device)
    loss = lambda r, f: relfast.discriminator_loss(r + 8, f, "rsgan")  # noqa: E731
    _, gradient, _ = value_and_gradients(loss, real, fake, upstream=2.0**20)
    assert gradient[0].item() == pytest.approx(-0.00033535, rel=1e-3)


@pytest.mark.parametrize("name", FUSED_LOSSES)
def test_first_and_second_derivatives_are_right(device, name):
    inputs = [torch.randn(5, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)]
    for role in ROLES:
        function = lambda r, f, role=role: getattr(relfast, role)(r, f + r.square(), name, weight=0.5)  # noqa: E731
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs)
        plain = torch.autograd.grad(function(*inputs), inputs)
        torch.testing.assert_close(torch.autograd.grad(function(*inputs), inputs, create_graph=True), plain)


@pytest.mark.parametrize("form", range(4))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_opcheck(device, form, dtype):
    assert extension.available(device.type)
    arguments = (*torch.randn(2, 7, 1, device=device).to(dtype), 0, form, 1.0, 0.0, 0.5, 0.5)
    torch.library.opcheck(extension.loss, arguments)
    value, saved = extension.loss(*arguments)
    torch.library.opcheck(extension.loss_backward, (torch.ones_like(value), saved, *arguments))


def test_every_call_gives_the_same_bits_on_any_number_of_threads(device):
    real, fake = torch.randn(2, 300_001, device=device)
    threads = torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(value_and_gradients(relfast.discriminator_loss, real, fake))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_the_loss_can_be_added_to_in_place():
    real = torch.randn(4, requires_grad=True)
    loss = relfast.discriminator_loss(real, torch.zeros(4), "rlsgan")
    loss += real.sum()
    loss.backward()
    torch.testing.assert_close(real.grad, (real.detach() - 1) / 2 + 1)


@pytest.mark.parametrize("ops", [relfast, reference])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", ["sgan", "rsgan", "rasgan", "hinge", "rhinge", "rahinge", "allpairs", "fgan-hellinger", "fgan-tv"]
)
def test_an_infinite_logit_on_its_own_side_counts_as_a_very_large_one(device, ops, name, dtype):
    def result(ops, role, high, low, dtype):
        winner, loser = torch.tensor([[high, 1.5, 0], [0.25, low, -1]], dtype=dtype, device=device)
        real, fake = (winner, loser) if role == "discriminator_loss" else (loser, winner)
        return value_and_gradients(lambda r, f: getattr(ops, role)(r, f, name), real, fake)

    for role in ROLES[:1] if name == "hinge" else ROLES:  # Hinge's generator loss has no floor.
        for high, low in ((torch.inf, 0), (0.5, -torch.inf), (torch.inf, -torch.inf)):
            expected = result(reference, role, min(high, 1e4), max(low, -1e4), torch.float64)
            for ours, theirs in zip(result(ops, role, high, low, dtype), expected, strict=True):
                assert_near(ours, theirs, TOLERANCES[dtype], floor=1e-12)
