"""Winograd's convolutions against torch's own in float64, alone and where the trainer uses them."""

import contextlib
import ctypes
import functools
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from relfast.engine import self_check
from relfast.ops import convolutions, extension, winograd
from tests.helpers import advance, assert_near, disturbed, tiny_step

pytestmark = pytest.mark.skipif(not winograd.available(), reason="needs AVX2 and GCC")

# Images, inputs, outputs, and the result's height and width.
SHAPES = {
    "one pixel": (1, 32, 32, 1, 1),
    "tiles cut short": (3, 32, 96, 5, 11),
    "blocks of every kind cut short": (35, 96, 160, 4, 7),
    "an image of several blocks": (2, 32, 32, 36, 38),
    "slabs": (67, 32, 32, 8, 8),
}


def last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.fixture(params=["AVX2", "AVX512"])
def _vectors(request, monkeypatch):
    if request.param == "AVX512" != torch.backends.cpu.get_cpu_capability():
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(winograd, "_WIDE", request.param == "AVX512")


@contextlib.contextmanager
def operations():
    """The names of those that run, inside other operations too."""
    names = set()
    with torch.autograd.profiler.profile() as profile:
        yield names
    names.update(event.name.rpartition(":")[2] for event in profile.function_events)


def checked(function, *tensors):
    """Compares the result and every gradient with torch's, and returns the operations that were used."""
    tensors = [x.requires_grad_() for x in tensors]
    expected = function(*(x.double() for x in tensors))
    upstream = torch.randn(expected.shape)
    with operations() as names, convolutions.faster():
        actual = function(*tensors)
        gradients = torch.autograd.grad(actual, tensors, upstream)
    theirs = torch.autograd.grad(expected, tensors, upstream.double())
    for a, b in zip([actual, *gradients], [expected, *theirs], strict=True):
        assert_near(a, b, 1e-5)
    return names


@pytest.mark.usefixtures("_vectors")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_pass_is_torchs(shape, stride, transposed, monkeypatch):
    monkeypatch.setattr(winograd, "gains", lambda result: True)
    images, inputs, outputs, height, width = SHAPES[shape]
    weight = last(outputs, inputs // stride, stride + 2, stride + 2)
    x, y = (
        last(images, inputs // stride, stride * height, stride * width),
        last(images, outputs, height, width),
    )
    function, x, biases = (F.conv_transpose2d, y, x.shape[1]) if transposed else (F.conv2d, x, outputs)
    used = checked(lambda *tensors: function(*tensors, stride, 1), x, weight, torch.randn(2 * biases)[::2])
    assert {"winograd", "winograd_transposed", "winograd_weight_gradient"} <= used


@pytest.mark.parametrize(
    ("kernel", "side", "options"),
    [
        (3, 8, {"padding": 0}),
        (3, 8, {"padding": (1, 0)}),
        (3, 8, {"dilation": 2}),
        (3, 8, {"groups": 2}),
        (3, 16, {"stride": 2}),
        (4, 8, {}),
        (4, 15, {"stride": 2}),
        (4, 16, {"stride": (2, 1)}),
        (5, 24, {"stride": 3}),
        (3, 2, {}),
    ],
    ids=str,
)
def test_other_convolutions_are_left_to_torch(kernel, side, options):
    x, weight = last(8, 32 * options.get("groups", 1), side, side), last(64, 32, kernel, kernel)
    used = checked(lambda x, weight: F.conv2d(x, weight, **{"padding": 1} | options), x, weight)
    assert not any("winograd" in name for name in used)


def test_the_layers_next_to_an_image_go_by_blocks():
    weight = last(32, 3, 4, 4)
    assert "flip" in checked(
        lambda x, w, b: F.conv2d(x, w, b, 2, 1), last(2, 3, 8, 12), weight, torch.randn(32)
    )
    assert "flip" in checked(lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), last(2, 32, 4, 6), weight)


def test_the_results_do_not_depend_on_the_threads():
    x, y, weight, before, results = (
        last(67, 32, 8, 8),
        last(67, 64, 8, 8),
        last(64, 32, 3, 3),
        torch.get_num_threads(),
        [],
    )
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        passes = winograd.convolution(x, weight, None, 1), winograd.transposed_convolution(y, weight, None, 1)
        results.append([*passes, winograd.weight_gradient(y, x, 1)])
    torch.testing.assert_close(*results[:2], rtol=0, atol=0)


def fenced(*shape):
    """Channels-last, and followed by a page that ends the process if it is read."""
    x = last(*shape)
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.float32)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0)
    return memory[: size // 4][-x.numel() :].as_strided(shape, x.stride()).copy_(x)


@pytest.mark.usefixtures("_vectors")
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_pass_reads_past_its_tensors(shape, stride):
    images, inputs, outputs, height, width = SHAPES[shape]
    x = fenced(images, inputs // stride, stride * height, stride * width)
    y, weight = fenced(images, outputs, height, width), fenced(outputs, x.shape[1], stride + 2, stride + 2)
    assert winograd.convolution(x, weight, None, stride).shape == y.shape
    assert winograd.transposed_convolution(y, weight, None, stride).shape == x.shape
    assert winograd.weight_gradient(y, x, stride).shape == weight.shape


def test_a_sample_that_is_not_finite_spoils_no_other():
    x, weight = last(9, 32, 4, 4), last(32, 32, 3, 3)
    x[4, 0, 1, 1] = torch.inf
    for result in (f(x, weight, None, 1) for f in (winograd.convolution, winograd.transposed_convolution)):
        assert result.isfinite().flatten(1).all(1).tolist() == [n != 4 for n in range(9)]


def test_other_threads_and_later_calls_keep_torchs_kernels():
    x, weight = last(8, 32, 8, 8), last(32, 32, 3, 3)
    convolve, ours = (
        functools.partial(F.conv2d, x, weight, padding=1),
        winograd.convolution(x, weight, None, 1),
    )
    with convolutions.faster(), ThreadPoolExecutor(1) as pool:
        here, there = convolve(), pool.submit(convolve).result()
    assert [torch.equal(result, ours) for result in (here, there, convolve())] == [True, False, False]


def test_a_weight_that_does_not_fit_gets_torchs_error():
    with convolutions.faster(), pytest.raises(RuntimeError, match="to have 64 channels"):
        F.conv2d(last(8, 32, 8, 8), last(32, 64, 3, 3), padding=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"arch": "dcgan", "critic_norm": "none", "critic_bias": "on", "loss": "rasgan-gp"},
        {"arch": "dcgan", "critic_norm": "batch", "loss": "rsgan-r1r2", "micro_batch": 8},
        {"arch": "standard", "updates": "one-pass"},
    ],
    ids=str,
)
def test_a_step_has_the_gradients_of_torchs_convolutions(settings, monkeypatch):
    settings |= {"generator_width": 16, "critic_width": 16, "batch_size": 16, "lr_critic": 1e-8}
    ours, theirs = (disturbed(tiny_step(**settings)) for _ in range(2))
    with operations() as names:
        advance(ours, [0])
    assert {"winograd", "winograd_transposed", "winograd_weight_gradient"} <= names
    monkeypatch.setitem(extension._available, "cpu", False)
    with operations() as names:
        advance(theirs, [0])
    assert "winograd" not in names
    # Rounding opens or shuts a few gates.
    for role in ("critic", "generator"):
        actual, expected = (getattr(step, role).gradient for step in (ours, theirs))
        assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("op", ["convolution", "transposed_convolution", "weight_gradient"])
def test_the_self_check_notices_a_wrong_pass(op, monkeypatch):
    right = getattr(winograd, op)
    monkeypatch.setattr(winograd, op, lambda *args: 1.01 * right(*args))
    assert self_check.kernels(torch.device("cpu"), torch.float32).startswith("a convolution differs")
