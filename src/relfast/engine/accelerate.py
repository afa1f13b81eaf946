"""Compiles a step and captures it in a CUDA graph, and leaves out whatever fails its check."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from relfast.engine import compiling, self_check
from relfast.engine.step import Step
from relfast.ops import extension
from relfast.system import world

_WARM_UP_CALLS = 3
KERNELS, COMPILER, GRAPH = "the fused kernels", "torch.compile", "a CUDA graph"


def _attempt(step: Step, work: Callable[[], str | None]) -> str | None:
    """The problem that `work` returns or raises, on any rank."""
    try:
        problem = work()
    except Exception as error:  # The compiler fails in many ways, bare assertions among them.
        cause = getattr(error, "inner_exception", error)
        problem = ": ".join([type(cause).__name__, *str(cause).strip().splitlines()[:1]])
    return step.world.any_problem(problem)


def _try_compiling(step: Step) -> str | None:
    """Compile the gradients, or say why that failed and leave the step as it is."""
    eager = step.differentiate
    functions: dict[object, Callable[..., Any]] = {}

    def differentiate(update: Any, *inputs: Any) -> Any:
        if update not in functions:
            functions[update] = compiling.compiled(partial(eager, update), inputs)
        return functions[update](*inputs)

    def first_call() -> None:
        with step.rehearsal(), world.muted():
            _numbered(step, step)(0)

    step.differentiate = differentiate
    problem = _attempt(step, first_call)
    if problem:
        step.differentiate = eager
    return problem


def compile_step(step: Step) -> bool:
    """Compile the gradients, unchecked. Returns whether that worked."""
    return _try_compiling(step) is None


def capture(graph: torch.cuda.CUDAGraph, work: Callable[[], object], prepare: Callable[[int], None]) -> None:
    """Record `work` in the graph, after some calls that are not recorded, each after `prepare`."""
    # cuDNN tries its algorithms, and libraries make their workspaces, on the stream that will capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            for number in range(_WARM_UP_CALLS):
                prepare(number)
                work()
    finally:  # Even after a failure, these calls must end before the state is put back.
        torch.cuda.current_stream().wait_stream(stream)
    # The loaders' threads and NCCL's go on calling CUDA meanwhile. After a failed capture,
    # torch.cuda.graph stays on its stream, so the outer block is what goes back.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(step: Step) -> Callable[[], None]:
    """The replay of the step's graph, unchecked."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(step.device), step.rehearsal():
        capture(graph, step, step.seek)
    return graph.replay


def _numbered(step: Step, launch: Callable[[], None]) -> Callable[[int], None]:
    def take_step(number: int) -> None:
        step.seek(number)
        launch()

    return take_step


def runner(step: Step) -> Callable[[int], None]:
    """A function that takes the step with a given number: on a GPU, as one graph, unchecked."""
    return _numbered(step, captured(step) if has_graphs(step.device) else step)


class Accelerated(NamedTuple):
    take_step: Callable[[int], None]
    problems: dict[str, str | None]  # For each level that was tried, why it is left out, or None.


def checked(step: Step, compiles: bool) -> Accelerated:
    """The fastest step that agrees with plain PyTorch. The run's state stays as it was."""
    problems: dict[str, str | None] = {}
    has_kernels = extension.available(step.device.type)
    problem = _attempt(step, lambda: self_check.kernels(step.device, step.dtype) if has_kernels else None)
    if problem:
        extension.leave_out(step.device.type)
    if problem or has_kernels:
        problems[KERNELS] = problem

    launch: Callable[[], None] = step
    captures = has_graphs(step.device)
    if compiles and step.untraceable:
        problems[COMPILER], compiles = step.untraceable, False
    if captures and (step.untraceable or step.reseeds_midway):
        problems[GRAPH], captures = step.untraceable or "micro-batches repeat their random numbers", False
    if not compiles and not captures:
        return Accelerated(_numbered(step, launch), problems)

    def record() -> None:
        nonlocal launch
        launch = captured(step)

    with step.rehearsal():
        eager, expected = step.differentiate, self_check.EagerStep(step)
        if compiles:
            problems[COMPILER] = _try_compiling(step) or _attempt(step, lambda: expected.disagreement(step))
            if problems[COMPILER]:
                step.differentiate = eager
        if captures:
            problems[GRAPH] = _attempt(step, record) or _attempt(step, lambda: expected.disagreement(launch))
            if problems[GRAPH]:
                launch = step
        if any(problems.values()):
            # A step that broke off has left the feeds' cursors behind. Seeking back refills them.
            _numbered(step, launch)(0)
    return Accelerated(_numbered(step, launch), problems)


def prepare(step: Step, compiles: bool) -> tuple[Callable[[int], None], bool]:
    """A function that takes the step with a given number, and whether that step is compiled."""
    if compiles and not step.untraceable:
        print("Compiling, which can take a minute or two the first time.", flush=True)
    take_step, problems = checked(step, compiles)
    for level, problem in problems.items():
        if problem and step.world.is_first:
            logging.getLogger("relfast").warning("relfast: training without %s: %s", level, problem)
    return take_step, compiles and not problems[COMPILER]
