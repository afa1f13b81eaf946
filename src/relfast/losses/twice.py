"""Calls a critic so that its result can be differentiated twice, as a gradient penalty needs."""

import contextlib
import contextvars
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from relfast.system.errors import UserError


class _Switch:
    """A setting of the whole process. The first thread to enter sets it, and the last to leave restores it.

    If each thread restored what it had found, one could put back another's setting for good.
    """

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._setting, self._restore = setting, contextlib.ExitStack()
        self._lock, self._users = threading.Lock(), 0
        # sdpa_kernel sets a context variable, which can only be reset in the context that set it.
        self._context = contextvars.Context()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._context.run(self._restore.enter_context, self._setting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._context.run(self._restore.close)


@contextlib.contextmanager
def _cudnn_off() -> Iterator[None]:
    # `torch.backends.cudnn.flags` would also change every setting that it is not given.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


_UNCOMPILED = _Switch(lambda: torch.compiler.set_stance("force_eager"))
_PLAIN_ATTENTION = _Switch(lambda: sdpa_kernel(SDPBackend.MATH))
_NO_CUDNN = _Switch(_cudnn_off)


class RecurrentWithoutCudnn(TorchFunctionMode):
    """cuDNN's recurrent layers have no second derivative. Its convolutions do, and stay in use."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recurrent = function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
        with _NO_CUDNN if recurrent else contextlib.nullcontext():
            return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Records a graph, whatever the caller's grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextlib.contextmanager
def differentiable(device: torch.device) -> Iterator[None]:
    """Records a graph with no compiled code in it, and no kernel that lacks a second derivative."""
    with contextlib.ExitStack() as stack:
        if not wants_graph():
            stack.enter_context(recording())
        stack.enter_context(_PLAIN_ATTENTION)
        if "torch._dynamo" in sys.modules:  # Nothing is compiled until the compiler is imported.
            stack.enter_context(_UNCOMPILED)
        if device.type == "cuda":
            stack.enter_context(RecurrentWithoutCudnn())
        yield


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """For a backward pass, in which each operation keeps the dtype that it had in the forward pass."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def outside_compiler[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the seconds that importing the compiler takes."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*args, **kwargs)

    return run


def wants_graph() -> bool:
    """Whether the caller's grad mode records a graph."""
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    """Applies it to the tensors in lists, tuples and dicts. A container with no change is not copied."""
    if isinstance(values, Tensor):
        return function(values)
    if not isinstance(values, list | tuple | dict):
        return values
    old = list(values.values() if isinstance(values, dict) else values)
    new = [map_tensors(function, value) for value in old]
    if all(map(operator.is_, old, new)):
        return values
    if isinstance(values, dict):
        return dict(zip(values, new, strict=True))
    return values._make(new) if hasattr(values, "_make") else type(values)(new)


def savable(values: Any) -> Any:
    """With a copy of each tensor that was made in inference mode, as autograd cannot save those."""
    return map_tensors(lambda x: x.clone() if x.is_inference() else x, values)


def call(
    critic: Callable[..., Any], batch: Tensor, args: Any, kwargs: Any, penalised: bool = True
) -> tuple[Tensor, Any]:
    """The tensor to differentiate by, and the output. The critic gets a copy, and may change it."""
    if not isinstance(args, list | tuple):
        raise UserError(f"args must be a list, as in args=[labels], not a {type(args).__name__}")
    with differentiable(batch.device) if penalised else contextlib.nullcontext():
        x, args, kwargs = savable((batch.detach(), args, kwargs or {}))
        if penalised:
            x.requires_grad_()
        return x, critic(x.clone(), *args, **kwargs)


class Pass(NamedTuple):
    """One call of the critic: the leaf that its batch came from, and each scale's logits."""

    x: Tensor
    logits: list[Tensor]


class InputGradients(NamedTuple):
    """For each pass, the logits to make the loss from, and the gradient of their sum."""

    logits: list[list[Tensor]]
    gradients: list[Tensor]
    method: str
    obstacle: str | None


def no_dependence() -> UserError:
    return UserError("the critic's logits have no gradient at its input. Does it detach the samples?")


def by_autograd(passes: Sequence[Pass], create_graph: bool) -> InputGradients:
    """The usual recipe. With a graph, autograd can go on to differentiate its own backward pass."""
    gradients = []
    for x, logits in passes:
        with differentiable(x.device), without_autocast(x.device):
            ones = [torch.ones_like(scale) for scale in logits]
            (gradient,) = torch.autograd.grad(logits, x, ones, create_graph=create_graph, allow_unused=True)
        if gradient is None:
            raise no_dependence()
        gradients.append(gradient)
    return InputGradients([each.logits for each in passes], gradients, "autograd", None)
