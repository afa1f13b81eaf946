"""The kernels around Muon's products, and Muon's direction."""

import math

import pytest
import torch

from relfast.engine import muon
from relfast.ops import extension
from relfast.ops.matrices import Layout
from tests.helpers import TOLERANCES, assert_near

SPLIT, SHAPES = 7, [(5, 9), (70, 40), (3, 2100), (9, 5)]
GROUPS = {"alone": [[0], [1], [2], [3]], "padded": [[1, 3, 0], [2]]}
SIZE = SPLIT + sum(map(math.prod, SHAPES))


def moved(groups, dtype, device, gradient, kind=""):
    """The batches, the flag, and weights that began at 1."""
    layout, wide = (
        Layout(SPLIT, SHAPES, groups, torch.device(device)),
        torch.promote_types(dtype, torch.float32),
    )
    slots, skipped = torch.zeros(layout.slots, dtype=dtype, device=device), torch.full((), 7.0, device=device)
    weights = torch.ones(SIZE, dtype=wide, device=device)
    getattr(layout, f"{kind}gather")(gradient.to(device, wide), slots, skipped)
    getattr(layout, f"{kind}descend")(weights, slots, torch.tensor(0.5, device=device))
    return layout.batches(slots), skipped.item(), weights


def assert_matches_reference(groups, dtype, device):
    gradient = torch.randn(SIZE)
    batches, skipped, weights = moved(groups, dtype, device, gradient)
    expected, _, expected_weights = moved(groups, torch.float64, "cpu", gradient, "plain_")
    assert skipped == 0
    for ours, theirs in zip([*batches, weights], [*expected, expected_weights], strict=True):
        assert_near(ours, theirs, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_the_kernels_match_the_reference(groups, dtype, device):
    assert extension.available(device.type)
    assert_matches_reference(groups, dtype, device)


def test_the_reference_pads_turns_and_scales():
    gradient = torch.randn(SIZE, dtype=torch.float64)
    (padded, _), _, weights = moved(GROUPS["padded"], torch.float64, "cpu", gradient, "plain_")
    last = gradient[-45:].view(9, 5) / gradient[-45:].norm()
    assert padded.shape == (3, 40, 70)
    torch.testing.assert_close(padded[1], torch.nn.functional.pad(last.T, (0, 61, 0, 35)))
    torch.testing.assert_close(weights[-45:], 1 - 0.5 * 3 * last.flatten())
    assert (weights[:SPLIT] == 1).all()


@pytest.mark.parametrize("kind", ["", "plain_"])
@pytest.mark.parametrize("place", [0, SPLIT, SIZE - 1])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_one_bad_number_anywhere_moves_no_weight(value, place, kind, device):
    gradient = torch.randn(SIZE)
    gradient[place] = value
    _, skipped, weights = moved(GROUPS["padded"], torch.bfloat16, device, gradient, kind)
    assert skipped == 1
    assert (weights == 1).all()


def test_a_gradient_of_zero_is_not_skipped_and_moves_nothing(device):
    _, skipped, weights = moved(GROUPS["alone"], torch.float32, device, torch.zeros(SIZE))
    assert skipped == 0
    assert (weights == 1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("values", [torch.logspace(0, -1.6, 16), torch.ones(16), torch.ones(1)], ids=len)
@pytest.mark.parametrize("iterations", [3, 4, 5])
def test_muon_brings_singular_values_near_one_and_keeps_their_vectors(iterations, values, dtype):
    u, v = (torch.linalg.qr(torch.randn(side, len(values))).Q for side in (48, 16))
    x = (u * values / values.norm() @ v.T).to(dtype)
    found = muon.orthogonalise(x, iterations).float()
    tolerance = 0.4 if dtype == torch.float32 else 0.6
    assert torch.linalg.matrix_norm(u.T @ found @ v - torch.eye(len(values)), 2) <= tolerance


@pytest.mark.parametrize("rank", [1, 32, 128])
@pytest.mark.parametrize("iterations", [3, 4, 5])
def test_iterating_on_the_gram_matrix_gives_the_same_direction(iterations, rank):
    """A gradient often has few directions, and in the others the Gram matrix holds only rounding."""
    x = torch.randn(128, rank) * torch.logspace(0, -4, rank) @ torch.randn(rank, 1024)
    x /= x.norm()
    expected = muon.orthogonalise(x[None].double(), iterations)[0]
    assert torch.linalg.matrix_norm(muon.orthogonalise(x, iterations) - expected, 2) < 0.01


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_five_iterations_step_as_torchs_muon_does_without_momentum(shape):
    theirs = torch.nn.Parameter(torch.zeros(shape))
    theirs.grad = gradient = torch.randn(shape) * torch.logspace(0, -1.5, shape[1])
    ours = -0.1 * 48**0.5 * muon.orthogonalise(gradient / gradient.norm(), 5)
    # torch scales a step to a fifth of the rate in each entry.
    options = {"weight_decay": 0, "momentum": 0, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    torch.optim.Muon([theirs], lr=0.5, **options).step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_padding_changes_no_direction():
    gradient, results = torch.randn(SIZE, dtype=torch.float64), []
    for groups in GROUPS.values():
        layout, weights = Layout(SPLIT, SHAPES, groups, gradient.device), torch.zeros_like(gradient)
        slots, directions = gradient.new_zeros(2, layout.slots).clone().unbind()
        layout.gather(gradient, slots, torch.zeros(()))
        for x, out in zip(layout.batches(slots), layout.batches(directions), strict=True):
            muon.orthogonalise(x, 3, out)
        layout.descend(weights, directions, torch.ones(()))
        results.append(weights)
    assert results[0].norm() > 0
    torch.testing.assert_close(*results)


def test_a_gpu_batches_small_matrices_and_leaves_a_large_one_alone():
    shapes = [(32, 48), (128, 1024), (2048, 8192), (512, 64)]
    assert muon.groups(shapes, torch.device("cuda")) == [[2], [1, 3, 0]]
    assert sorted(muon.groups(shapes, torch.device("cpu"))) == [[0], [1], [2], [3]]
