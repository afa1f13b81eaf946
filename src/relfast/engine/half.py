"""Half precision on hardware that lacks it, as when a bfloat16 run is continued on an older CPU.

torch's own fallback is tens of times slower than float32. Hardware that has it adds up its products in
float32 and rounds the sum, so doing the same here keeps the run's arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from relfast.system import hardware

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_aten = torch.ops.aten
_PRODUCTS = {
    _aten.convolution.default,
    _aten.convolution_backward.default,
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
}


class _InFloat32(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in _PRODUCTS or args[0].dtype != self._dtype:
            return op(*args, **(kwargs or {}))
        wide = op(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {}))
        return tree_map_only(Tensor, lambda x: x.to(self._dtype), wide)


def is_lacking(dtype: torch.dtype, device: torch.device) -> bool:
    if dtype == torch.bfloat16:
        return not hardware.has_bfloat16(device)
    return dtype == torch.float16 and device.type == "cpu"


def multiplies_in_float32(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 or is_lacking(dtype, device)


def adapted[**P, R](function: Callable[P, R], dtype: torch.dtype, device: torch.device) -> Callable[P, R]:
    """`function`, with its convolutions and matrix products emulated if this device needs that."""

    def emulated(*args: P.args, **kwargs: P.kwargs) -> R:
        with _InFloat32(dtype):
            return function(*args, **kwargs)

    return emulated if is_lacking(dtype, device) else function
