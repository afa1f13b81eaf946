"""csrc/cuda.cu, built for the CPU against tests/cuda_on_host, and compared with the reference.

This checks the kernels' indexing, barriers and launch shapes. It says nothing of nvcc, streams or speed.
"""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from relfast.engine import self_check
from relfast.ops import extension
from tests import test_augment, test_losses, test_matrices, test_norm_penalty
from tests.helpers import FUSED_LOSSES, TOLERANCES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's ucontext")

TESTS, TORCH = Path(__file__).parent, Path(torch.__file__).parent
CSRC = TESTS.parent / "csrc"
OPS = re.findall(r'library\.impl\("(\w+)"', (CSRC / "ops.h").read_text())
# An expression of the source, and a wrong one. Building takes seconds, so one build holds them all.
FAULTS = [
    ("part * kThreads + threadIdx.x", "part + threadIdx.x"),
    ("r * per_row + part", "r + part"),
    ("kThreads / lanes", "kThreads / lanes + 1"),
    ("kAhead * stride", "kAhead * stride + 1"),
]
SHAPES = {
    "one element": (1,),
    "one block": (2, 4096),
    "few rows in parts": (2, 4097),
    "more parts than threads": (1, 257 * 2048 + 1),
    "rows in parts": (3, 3, 37, 41),
    "more rows than threads": (257, 5),
    "blocks that loop": (1024, 2051),
}


def source_for_the_host():
    source = (CSRC / "cuda.cu").read_text()
    source = re.sub(r"(\w+)<<<(.*)>>>(.*);", r"host::launch(\2, [&] { \1\3; });", source)
    changes = [
        ("torch::stable::accelerator::DeviceGuard", "host::DeviceGuard"),
        ("IMPL(relfast, CUDA,", "IMPL(relfast_on_host, CPU,"),
    ]
    for number, (right, wrong) in enumerate(FAULTS, 1):
        changes.append((right, f"(planted_fault == {number} ? {wrong} : {right})"))
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda_on_host") / "kernels.so"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-xc++", "-", "-o", path]
    command += [f"-I{folder}" for folder in (TESTS / "cuda_on_host", CSRC, TORCH / "include")]
    command += ["-DTORCH_TARGET_VERSION=0x020b000000000000", f"-L{TORCH / 'lib'}", "-ltorch_cpu"]
    subprocess.run(command, input=source_for_the_host(), text=True, check=True)
    for name in OPS:
        schema = str(getattr(extension, name)._schema)
        torch.library.define(f"relfast_on_host::{name}", schema.removeprefix(f"relfast::{name}"))
    return ctypes.CDLL(path)


@pytest.fixture(autouse=True)
def _on_the_host(library, monkeypatch):
    assert extension.available("cpu")
    for name in OPS:
        monkeypatch.setattr(extension, name, getattr(torch.ops.relfast_on_host, name).default)
    torch.use_deterministic_algorithms(True)  # New tensors then hold NaN, so a missed element shows.
    yield
    torch.use_deterministic_algorithms(False)
    plant(library, 0)


def plant(library, number):
    ctypes.c_int.in_dll(library, "planted_fault").value = number


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FUSED_LOSSES)
def test_every_loss_kernel_matches_the_reference(name, dtype):
    # One block takes up to 4,096 logits.
    for size in (1, 33, 4096, 4097):
        real, fake = (3 * torch.randn(2, size) + 0.5).to(dtype)
        for role in test_losses.ROLES:
            test_losses.assert_matches_reference(role, real + 1, fake, name, weight=0.5)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("options", [{}, {"mean": "detached"}], ids=str)
def test_batches_of_unlike_lengths_match_the_reference(options, dtype):
    for sizes in ((5, 300), (6200, 7), (7, 6200)):
        real, fake = (torch.randn(size).to(dtype) for size in sizes)
        test_losses.assert_matches_reference("discriminator_loss", real, fake, "rasgan", **options)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_penalty_matches_the_reference_at_every_launch_shape(shape, dtype):
    test_norm_penalty.assert_matches_reference(torch.randn(shape).to(dtype), 1.0)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", test_augment.SHAPES, ids=str)
def test_augmentation_matches_the_reference(shape, dtype):
    test_augment.assert_matches_reference(shape, dtype, "cpu")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("groups", test_matrices.GROUPS.values(), ids=test_matrices.GROUPS)
def test_the_optimisers_kernels_match_the_reference(groups, dtype):
    test_matrices.assert_matches_reference(groups, dtype, "cpu")


@pytest.mark.parametrize("number", range(1, len(FAULTS) + 1), ids=[wrong for _, wrong in FAULTS])
def test_a_planted_indexing_fault_fails_those_comparisons(library, number):
    def compare_all():
        for shape in SHAPES.values():
            test_norm_penalty.assert_matches_reference(torch.randn(shape), 1.0)

    plant(library, number)
    with pytest.raises(AssertionError, match="not close"):
        compare_all()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_runs_own_check_passes_these_kernels_and_catches_a_planted_fault(library, dtype):
    assert self_check.kernels(torch.device("cpu"), dtype) is None
    plant(library, 2)
    assert "differs from the reference" in self_check.kernels(torch.device("cpu"), dtype)
