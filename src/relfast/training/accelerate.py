"""Compiles a step and captures it in a CUDA graph, without changing the run."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relfast.training.step import Step

_WARM_UP_STEPS = 3


def _compiled(function: Callable[..., Any], *example: Tensor) -> Callable[..., Any]:
    # torch.compile refuses code that reads or differentiates autograd's graph. A trace of that code
    # is a flat list of operations, backward passes included, and it takes that whole.
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda *inputs: function(*inputs))(*example)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    compiled = torch.compile(traced, fullgraph=True, dynamic=False)
    with torch.no_grad():
        compiled(*example)
    return compiled


def compile_step(step: Step) -> bool:
    """Compile both gradients. Where the compiler cannot work, say so and leave the step as it is."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor.exc import TritonMissing

    # Drawing real examples would move the step's place in its data.
    r, count = step.recipe, step.recipe.batch_size * step.recipe.pack
    images = torch.zeros(
        count, r.size.height, r.size.width, r.channels, dtype=torch.uint8, device=step.device
    )
    noise, mix = (
        torch.zeros(count, r.noise, device=step.device),
        torch.zeros(r.batch_size, device=step.device),
    )
    try:
        critic = _compiled(step.critic_gradients, images.permute(0, 3, 1, 2), noise, mix)
        generator = _compiled(step.generator_gradients, images.permute(0, 3, 1, 2), noise)
    except (BackendCompilerFailed, TritonMissing) as error:
        cause = str(getattr(error, "inner_exception", error)).strip().splitlines()[0]
        logging.getLogger("relfast").warning(
            "relfast: training without torch.compile, which failed: %s", cause
        )
        return False
    step.critic_gradients, step.generator_gradients = critic, generator
    return True


def _captured(step: Step) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    graph.register_generator_state(step.random)
    with step.rehearsal():
        # cuDNN tries its algorithms, and libraries make their workspaces, on the stream that will capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for number in range(_WARM_UP_STEPS):
                step.seek(number)
                step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            step()
    return graph.replay


def runner(step: Step) -> Callable[[int], None]:
    """A function that takes the step with a given number: on a GPU, as one graph."""
    launch = _captured(step) if step.device.type == "cuda" else step

    def run(number: int) -> None:
        step.seek(number)
        launch()

    return run
