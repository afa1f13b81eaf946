"""Compiles a step and captures it in a CUDA graph, without changing the run."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from relfast.errors import UserError
from relfast.training.step import Step

_WARM_UP_CALLS = 3


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if leaf is not None]


def _filler(like: Any) -> Callable[[Any], Any]:
    """The inverse of `_tensors`, for trees that have this one's form."""
    leaves, form = tree_flatten(like)
    present = [leaf is not None for leaf in leaves]

    def fill(tensors: Any) -> Any:
        stream = iter(tensors)
        return tree_unflatten([next(stream) if there else None for there in present], form)

    return fill


def _compiled(function: Callable[..., Any], example: tuple[Any, ...]) -> Callable[..., Any]:
    # torch.compile refuses code that reads or differentiates autograd's graph. A trace of that code
    # is a flat list of operations, backward passes included, and it takes that whole.
    from torch.fx.experimental.proxy_tensor import make_fx

    fillers = [_filler(example)]

    def flat(*tensors: Tensor) -> list[Tensor]:
        result = function(*fillers[0](tensors))
        fillers.append(_filler(result))
        return _tensors(result)

    traced = make_fx(flat)(*_tensors(example))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    compiled = torch.compile(traced, fullgraph=True, dynamic=False)
    return lambda *inputs: fillers[1](compiled(*_tensors(inputs)))


def compile_step(step: Step) -> bool:
    """Compile the gradients. Where the compiler cannot work, say so and leave the step as it is."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor.exc import TritonMissing

    eager = step.differentiate
    functions: dict[str, Callable[..., Any]] = {}

    def differentiate(role: Any, *inputs: Any) -> Any:
        if role not in functions:
            functions[role] = _compiled(partial(eager, role), inputs)
        return functions[role](*inputs)

    step.differentiate = differentiate
    try:
        with step.rehearsal():
            step.seek(0)
            step()
    except (BackendCompilerFailed, TritonMissing) as error:
        if step.world.size > 1:
            raise UserError(f"torch.compile failed: {_cause(error)}. Add --compile off") from None
        logging.getLogger("relfast").warning(
            "relfast: training without torch.compile, which failed: %s", _cause(error)
        )
        step.differentiate = eager
        return False
    return True


def _cause(error: Exception) -> str:
    return str(getattr(error, "inner_exception", error)).strip().splitlines()[0]


def capture(graph: torch.cuda.CUDAGraph, work: Callable[[], object], prepare: Callable[[int], None]) -> None:
    """Record `work` in the graph, after some calls that are not recorded, each after `prepare`."""
    # cuDNN tries its algorithms, and libraries make their workspaces, on the stream that will capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for number in range(_WARM_UP_CALLS):
            prepare(number)
            work()
    torch.cuda.current_stream().wait_stream(stream)
    # The loaders' threads and NCCL's go on calling CUDA meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()


def runner(step: Step) -> Callable[[int], None]:
    """A function that takes the step with a given number: on a GPU, as one graph."""
    launch: Callable[[], None] = step
    if step.device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with step.rehearsal():
            capture(graph, step, step.seek)
        launch = graph.replay

    def run(number: int) -> None:
        step.seek(number)
        launch()

    return run


def prepare(step: Step, compiles: bool) -> tuple[Callable[[int], None], bool]:
    """A function that takes the step with a given number, and whether that step is compiled."""
    if compiles:
        print("Compiling, which takes up to a minute the first time.", flush=True)
    compiled = compiles and compile_step(step)
    return runner(step), compiled
