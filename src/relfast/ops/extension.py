"""Declares the extension's ops, and finds out whether a device can run them."""

import functools
import json
import logging
import sys
from pathlib import Path

import torch
from torch import Tensor

LIBRARIES = Path(__file__).parents[1] / "lib"
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_COMPILERS = {"cpu": "a C++ compiler", "cuda": f"an nvcc that matches torch's CUDA ({torch.version.cuda})"}

_LOSS = (
    "Tensor first, Tensor second, int family, int form, "
    "float first_target, float second_target, float first_weight, float second_weight"
)
torch.library.define("relfast::loss", f"({_LOSS}) -> (Tensor, Tensor)")
torch.library.define(
    "relfast::loss_backward", f"(Tensor upstream, Tensor saved, {_LOSS}) -> (Tensor, Tensor)"
)
torch.library.define("relfast::norm_penalty", "(Tensor values, float target) -> (Tensor, Tensor)")
torch.library.define(
    "relfast::norm_penalty_backward", "(Tensor upstream, Tensor norms, Tensor values, float target) -> Tensor"
)
torch.library.define(
    "relfast::augment",
    "(Tensor pixels, Tensor uniforms, ScalarType dtype, bool backward, int first, bool flips, "
    "bool recolours, int reach_down, int hole_down, int reach_across, int hole_across) -> Tensor",
)
_TABLE = "Tensor table, int longest, bool padded"
torch.library.define(
    "relfast::gather_matrices", f"(Tensor gradient, Tensor(a!) slots, Tensor(b!) skipped, {_TABLE}) -> ()"
)
torch.library.define(
    "relfast::descend_matrices", f"(Tensor(a!) weights, Tensor slots, Tensor lr, {_TABLE}) -> ()"
)
_WINOGRAD = "int stride, bool wide) -> Tensor"
torch.library.define("relfast::winograd", f"(Tensor x, Tensor weight, Tensor? bias, {_WINOGRAD}")
torch.library.define("relfast::winograd_transposed", f"(Tensor y, Tensor weight, Tensor? bias, {_WINOGRAD}")
torch.library.define("relfast::winograd_weight_gradient", f"(Tensor y, Tensor x, {_WINOGRAD}")
augment = torch.ops.relfast.augment.default
descend_matrices = torch.ops.relfast.descend_matrices.default
gather_matrices = torch.ops.relfast.gather_matrices.default
loss = torch.ops.relfast.loss.default
loss_backward = torch.ops.relfast.loss_backward.default
norm_penalty = torch.ops.relfast.norm_penalty.default
norm_penalty_backward = torch.ops.relfast.norm_penalty_backward.default
winograd = torch.ops.relfast.winograd.default
winograd_transposed = torch.ops.relfast.winograd_transposed.default
winograd_weight_gradient = torch.ops.relfast.winograd_weight_gradient.default


def _scalar_and_saved(like: Tensor, saved: int) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(like.dtype, torch.float32)
    return like.new_empty((), dtype=dtype), like.new_empty(saved, dtype=dtype)


torch.library.register_fake(loss, lambda first, *_: _scalar_and_saved(first, 4))
torch.library.register_fake(norm_penalty, lambda values, _: _scalar_and_saved(values, values.shape[0]))
torch.library.register_fake(
    loss_backward, lambda _, __, first, second, *___: (torch.empty_like(first), torch.empty_like(second))
)
torch.library.register_fake(norm_penalty_backward, lambda _, __, values, ___: torch.empty_like(values))
torch.library.register_fake(augment, lambda pixels, _, dtype, *__: torch.empty_like(pixels, dtype=dtype))


def build_facts() -> dict[str, str]:
    """What the install recorded: its compilers, and why it left a library out."""
    record = LIBRARIES / "build.json"
    return json.loads(record.read_bytes()) if record.exists() else {}


def _device_in_use(device_type: str) -> torch.device:
    """A tensor on any other GPU would make a context there, which takes hundreds of megabytes."""
    if device_type != "cuda":
        return torch.device(device_type)
    indices = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    return torch.device("cuda", next(filter(torch.cuda.memory_reserved, indices), indices[0]))


@functools.cache
def problem(device_type: str) -> str | None:
    """Why the fused ops cannot run on this kind of device, and what to do; None if they can."""
    if device_type not in _COMPILERS:
        return f"there are no fused ops for {device_type}"
    library = LIBRARIES / f"relfast_{device_type}{_SUFFIX}"
    advice = f"reinstall relfast with {_COMPILERS[device_type]} on the PATH"
    if not library.exists():
        cause = build_facts().get(f"{device_type} library", "it is missing")
        return f"the {device_type} library was not built ({cause}): {advice}"
    try:
        torch.ops.load_library(library)
        # A library from a newer CUDA than the driver's loads, and fails only when a kernel starts.
        norm_penalty(torch.ones(1, 1, device=_device_in_use(device_type)), 1.0)
    except (OSError, RuntimeError) as error:
        return f"the {device_type} library cannot run ({str(error).splitlines()[0]}): {advice}"
    return None


_available: dict[str, bool] = {}


def available(device_type: str) -> bool:
    if device_type not in _available:
        _available[device_type] = problem(device_type) is None
        if not _available[device_type]:
            logging.getLogger("relfast").warning("relfast: using plain PyTorch, as %s", problem(device_type))
    return _available[device_type]


def leave_out(device_type: str) -> None:
    """From now on, plain PyTorch serves on this kind of device."""
    _available[device_type] = False


# What torch.compiler.assume_constant_result does, without the seconds that importing the compiler takes.
available._dynamo_marked_constant = True  # type: ignore[attr-defined]
