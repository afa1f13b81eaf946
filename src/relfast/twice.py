"""Calls a critic so that its result can be differentiated twice, as a gradient penalty needs."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class _Switch:
    """A setting of the whole process. The first thread to enter sets it, and the last to leave restores it.

    If each thread restored what it had found, one could put back another's setting for good.
    """

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._setting, self._restore = setting, contextlib.ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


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
def differentiable(device: torch.device) -> Iterator[None]:
    """Records a graph in any grad mode, with no compiled code or kernel that lacks a second derivative."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_PLAIN_ATTENTION)
        if "torch._dynamo" in sys.modules:  # Nothing is compiled until the compiler is imported.
            stack.enter_context(_UNCOMPILED)
        if device.type == "cuda":
            stack.enter_context(RecurrentWithoutCudnn())
        yield


def wants_graph() -> bool:
    """Whether the caller's grad mode records a graph."""
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def savable(values: Any) -> Any:
    """Tensors, alone or in lists, tuples and dicts, with a copy of each that was made in inference mode.

    Autograd cannot save those.
    """
    return tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, values)


def call(critic: Callable[..., Any], batch: Tensor, args: Any, kwargs: Any) -> tuple[Tensor, Any]:
    """The tensor to differentiate by, and the output. The critic gets a copy, and may change it."""
    with differentiable(batch.device):
        x = savable(batch).detach().requires_grad_()
        return x, critic(x.clone(), *savable(list(args)), **savable(dict(kwargs or {})))
