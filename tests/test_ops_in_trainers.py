"""The ops among what other trainers use: the compiler, CUDA graphs and several ranks."""

import copy
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import relfast
from benchmarks.stock import graphed
from relfast import reference
from relfast.ops import extension
from tests.critics import setup
from tests.test_accelerate import Trace
from tests.test_losses import value_and_gradients


def small_critic():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 4), nn.Flatten())


def in_two_calls(ops, critic, real, fake, **options):
    loss = ops.discriminator_loss(critic(real), critic(fake), "rasgan", **options)
    return loss + 10 * ops.gradient_penalty(critic, real, fake, kind="r1r2")


def in_one_call(ops, critic, real, fake, **options):
    return ops.critic_loss(critic, real, fake, "rasgan-r1r2", penalty_weight=20, **options).total


WAYS = pytest.mark.parametrize("way", [in_two_calls, in_one_call])


def gradients(loss, critic):
    return torch.autograd.grad(loss, list(critic.parameters()))


def test_the_losses_and_the_norm_penalty_compile_as_one_graph(device):
    def total(ops, r, f):
        losses = ops.discriminator_loss(r, f, "rasgan") + ops.generator_loss(r * 2, f, "RSGAN", weight=0.5)
        return losses + ops.generator_loss(None, f, "hinge") + ops.gradient_norm_penalty(r + f)

    compiled = torch.compile(lambda r, f: total(relfast, r, f), fullgraph=True)
    for size in (5, 9):
        real, fake = torch.randn(2, size, 3, device=device)
        expected = value_and_gradients(lambda r, f: total(reference, r, f), real, fake)
        torch.testing.assert_close(value_and_gradients(compiled, real, fake), expected)


@pytest.mark.parametrize("compiled", ["critic", "step", "both"])
@WAYS
def test_the_penalty_keeps_its_gradient_under_the_compiler(device, compiled, way):
    critic, (real, fake) = (
        small_critic().to(device).double(),
        torch.randn(2, 4, 3, 6, 6, device=device).double(),
    )
    expected = gradients(in_two_calls(reference, critic, real, fake), critic)
    torch.compiler.reset()
    wrapped = critic if compiled == "step" else torch.compile(critic, backend="aot_eager")
    step = way if compiled == "critic" else torch.compile(way, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(gradients(step(relfast, wrapped, real, fake), critic), expected)


@pytest.mark.cuda
@WAYS
def test_a_replayed_graph_follows_its_inputs(way):
    critic, images = small_critic().cuda().double(), torch.randn(2, 4, 3, 6, 6, device="cuda").double()
    results = []
    replay = graphed(lambda: results.append(gradients(way(relfast, critic, *images), critic)))
    images.normal_()
    replay()
    torch.testing.assert_close(results[-1], gradients(in_two_calls(reference, critic, *images), critic))


@pytest.mark.parametrize("name", ["residual", "scales", "vgg", "minibatch deviation"])
@pytest.mark.parametrize("loss", ["rasgan-r1r2", "tprls-gp"])
def test_the_update_reads_nothing_from_the_device_as_a_cuda_graph_needs(name, loss):
    (critic, real, fake), weight = setup(name), torch.tensor(0.3)
    options = {} if "tprls" in loss else {"mask": torch.ones(len(real), dtype=torch.bool), "per_sample": True}
    extension.available("cpu")
    with Trace() as trace:
        relfast.critic_loss(critic, real, fake, loss, penalty_weight=weight, **options).total.backward()
    assert trace.host_reads == []


def _rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    critic, (real, fake) = small_critic().double(), torch.randn(2, 8, 3, 6, 6).double()
    whole, wrapped = copy.deepcopy(critic), nn.parallel.DistributedDataParallel(critic)
    mine = real.chunk(2)[rank], fake.chunk(2)[rank]
    for _ in range(2):
        critic.zero_grad()
        in_two_calls(relfast, wrapped, *mine, mean=relfast.mean_over_ranks).backward()
        expected = gradients(in_two_calls(reference, whole, real, fake), whole)
        torch.testing.assert_close([p.grad for p in critic.parameters()], expected)

        # A penalty with a backward pass of its own, as in lazy regularisation.
        critic.zero_grad()
        relfast.gradient_penalty(wrapped, mine[0], kind="r1").backward()
        penalty = reference.gradient_penalty(whole, real, kind="r1")
        expected = torch.autograd.grad(penalty, list(whole.parameters()), materialize_grads=True)
        torch.testing.assert_close([p.grad for p in critic.parameters()], expected)

    for unused in (False, True):
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(whole), find_unused_parameters=unused)
        for _ in range(2):
            wrapped.zero_grad()
            with wrapped.no_sync():
                (in_one_call(relfast, wrapped, *mine, mean=relfast.mean_over_ranks) / 4).backward()
            (in_one_call(relfast, wrapped, *mine, mean=relfast.mean_over_ranks) * 3 / 4).backward()
            expected = gradients(in_two_calls(reference, whole, real, fake), whole)
            torch.testing.assert_close([p.grad for p in wrapped.parameters()], expected)

    # Before each call, DDP writes to the buffers that the call before it saved.
    whole = nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(3, 3, 1)), nn.BatchNorm2d(3), whole).double()
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    for _ in range(2):
        wrapped.zero_grad()
        in_one_call(relfast, wrapped, real, fake).backward()
        expected = gradients(in_one_call(reference, whole, real, fake), whole)
        torch.testing.assert_close([p.grad for p in wrapped.parameters()], expected)
    dist.destroy_process_group()


def test_two_ddp_ranks_get_the_gradient_of_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(_rank, args=(tmp_path,), nprocs=2)


@pytest.mark.parametrize(("library", "cause"), [(None, "was not built"), (b"not a library", "cannot run")])
def test_without_its_library_the_reference_serves_and_one_line_says_why(
    tmp_path, monkeypatch, caplog, library, cause
):
    if library:
        (tmp_path / "relfast_cpu.so").write_bytes(library)
    monkeypatch.setattr(extension, "LIBRARIES", tmp_path)
    monkeypatch.setattr(extension, "problem", extension.problem.__wrapped__)
    monkeypatch.setattr(extension, "_available", {})
    for op in ("loss", "norm_penalty"):
        monkeypatch.setattr(extension, op, None)
    critic, images = small_critic(), torch.randn(2, 4, 3, 6, 6)
    actual, expected = (gradients(in_two_calls(ops, critic, *images), critic) for ops in (relfast, reference))
    torch.testing.assert_close(actual, expected)
    (line,) = caplog.messages
    assert cause in line
    assert "reinstall relfast with a C++ compiler" in line
    assert "\n" not in line


def test_using_the_ops_loads_nothing_heavy():
    code = (
        "import sys, torch, relfast; relfast.discriminator_loss(torch.ones(2), torch.ones(2));"
        "print([m for m in ('torch._dynamo', 'torchvision', 'matplotlib', 'PIL') if m in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_the_example_trainer_finds_its_ring():
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "own_trainer.py")
    points = example["train"]()
    assert (points.norm(dim=1) - 2).abs().median() < 0.2
    assert torch.histc(torch.atan2(*points.T), 8, -torch.pi, torch.pi).min() > len(points) / 8 / 3
