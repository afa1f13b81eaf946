"""Compiling and capturing change how fast a step is, and nothing else."""

import gc
import subprocess
import sys

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from relfast.engine import accelerate
from relfast.system.size import Size
from tests.helpers import TINY_FLAGS, advance, assert_near, disturbed, snapshot, tiny_step

CRITICS = [
    {},
    {"loss": "rsgan-r1r2"},
    {"loss": "hinge"},
    {"arch": "dcgan", "critic_norm": "batch", "pack": 2},
    {
        "arch": "resnet",
        "critic_norm": "none",
        "updates": "one-pass",
        "classes": 3,
        "augment": "all",
        "flip": "on",
    },
    {"optimiser": "muon", "micro_batch": 2},
]
MOVING = {"average": 0.05, "lr_decay": 0.001, "warm_up": 5, "anneal": 900, "penalty_final": 0.1}


class Trace(TorchDispatchMode):
    """What a CUDA graph would freeze: each operation, its scalar arguments, and the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.host_reads, self.channels_last = [], [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), (args, kwargs))))
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        # A tensor made from Python's numbers would be a copy from the host.
        if reads or op == torch.ops.aten.lift_fresh.default:
            self.host_reads.append(op)
        result = op(*args, **(kwargs or {}))
        if op == torch.ops.aten.convolution.default and min(result.shape[1:]) > 1:
            self.channels_last |= result.is_contiguous(memory_format=torch.channels_last)
        return result


def traced(step, number):
    step.seek(number)
    with Trace() as trace:
        step()
    return trace


@pytest.mark.parametrize("settings", CRITICS, ids=str)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_step_can_be_captured(settings, precision):
    step = tiny_step(**settings, **MOVING, precision=precision)
    addresses = [tensor.data_ptr() for tensor in step.state().values()]
    first, second, later = (traced(step, number) for number in (0, 1, 1000))
    assert first.host_reads == []
    assert not [op for op, _ in first.calls if torch.Tag.nondeterministic_seeded in op.tags]
    assert first.calls == second.calls == later.calls
    assert addresses == [tensor.data_ptr() for tensor in step.state().values()]


@pytest.mark.parametrize("settings", CRITICS, ids=str)
def test_no_part_of_autograds_graph_outlives_a_step(settings):
    """A node remembers the stream that it was made on, and one from another stream breaks a capture."""
    step = tiny_step(**settings)
    parameters = [*step.critic.parameters, *step.generator.parameters]
    held = [get_gradient_edge(parameter).node for parameter in parameters]
    for index in range(len(held)):
        held[index].metadata["old"] = True
    gc.disable()  # torch does not collect before it captures.
    try:
        advance(step, [0])
        held.clear()
        assert not any(get_gradient_edge(parameter).node.metadata for parameter in parameters)
    finally:
        gc.enable()


def test_the_trace_notices_a_host_read_and_a_frozen_scalar():
    with Trace() as trace:
        for scale in (1.0, 2.0):
            torch.ones(1).mul(scale).item()
    assert len(trace.host_reads) == 2
    assert trace.calls[:3] != trace.calls[3:]


@pytest.mark.parametrize("settings", [CRITICS[0], CRITICS[3] | {"updates": "one-pass"}, CRITICS[4]], ids=str)
def test_a_compiled_step_matches_an_eager_one(device, settings):
    # Compiling takes seconds for each layer, so the networks are the smallest.
    settings = {"arch": "dcgan", "size": Size(16, 16), "generator_norm": "none", **settings, **MOVING}
    eager, compiled = (disturbed(tiny_step(device, torch.float64, **settings)) for _ in range(2))
    assert accelerate.compile_step(compiled)
    # From step 1, as when a run is continued. Compiling again here would count as training time.
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in (eager, compiled):
            advance(step, range(1, 4))
    torch.testing.assert_close(compiled.state(), eager.state())


def test_a_missing_compiler_costs_speed_and_not_the_run(caplog):
    step, eager = tiny_step(critic_width=3), tiny_step(critic_width=3)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        assert not accelerate.prepare(step, compiles=True)[1]
    assert sum("training without torch.compile" in message for message in caplog.messages) == 1
    for each in (step, eager):
        advance(each, range(2))
    torch.testing.assert_close(step.state(), eager.state(), rtol=0, atol=0)


def test_a_rehearsal_leaves_the_run_as_it_was():
    step, undisturbed = tiny_step(**MOVING), tiny_step(**MOVING)
    with step.rehearsal():
        advance(step, range(3))
    for each in (step, undisturbed):
        advance(each, range(2))
    torch.testing.assert_close(step.state(), undisturbed.state(), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])
@pytest.mark.parametrize("settings", CRITICS, ids=str)
def test_a_replayed_step_matches_an_eager_one_throughout_a_run(settings, compiled):
    replayed, eager = (disturbed(tiny_step("cuda:0", torch.float64, **settings, **MOVING)) for _ in range(2))
    assert not compiled or accelerate.compile_step(replayed)
    run = accelerate.runner(replayed)
    torch.testing.assert_close(replayed.state(), eager.state(), rtol=0, atol=0)
    # Past the end of the tables on the device, and then a jump, as after a restart.
    for number in [*range(260), 1000]:
        before = snapshot(replayed)
        run(number)
        if number in (0, 1, 255, 256, 1000):
            eager.load(before)
            advance(eager, [number])
            for name, tensor in eager.state().items():
                assert_near(replayed.state()[name], tensor, 1e-6, floor=1e-9)


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True], ids=["plain", "compiled"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("settings", [CRITICS[0], CRITICS[3], CRITICS[5]], ids=str)
def test_a_replayed_step_matches_an_eager_one_in_a_runs_own_precision(settings, precision, compiles):
    """In float64 cuDNN uses neither tensor cores nor channels-last, and they need widths of 8 or more."""
    widths = {"generator_width": 16, "critic_width": 16}
    step = disturbed(tiny_step("cuda:0", **settings, **MOVING, **widths, precision=precision))
    with Trace() as trace, step.rehearsal():
        advance(step, [0])
    assert trace.channels_last
    take_step, problems = accelerate.checked(step, compiles)
    assert accelerate.GRAPH in problems
    assert not any(problems.values()), problems
    for number in range(260):
        take_step(number)
    assert step.skipped_updates(260) < 20


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_run_on_the_second_gpu_makes_no_context_on_the_first():
    flags = [*TINY_FLAGS, "--device=cuda:1", "--steps=2", "--compile=on", "--loader=cache"]
    code = (
        "import torch, relfast; from relfast import train;"
        "relfast.gradient_norm_penalty(torch.ones(2, 2, device='cuda:1'));"
        f"train.main({flags}); assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
