"""What is needed to handle a torch module that someone else wrote."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def unwrapped(module: Any) -> Any:
    """Without `torch.compile` or a wrapper for several devices, as relfast does those jobs itself."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        module, "_orig_mod"
    ):
        module = module._orig_mod if hasattr(module, "_orig_mod") else module.module
    return module


@torch.no_grad()
def frozen_copy[M: nn.Module](module: M) -> M:
    # `weight_norm` and `spectral_norm` leave a computed weight on the module, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in (*vars(layer).values(), *layer.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    result = copy.deepcopy(module, computed)
    for parameter in result.parameters():
        parameter.requires_grad_(False)
    return result


def tensors(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, each once."""
    return {name: x.detach() for name, x in (*module.named_parameters(), *module.named_buffers())}


def misfit(stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> str | None:
    """The first difference in names or shapes, in words."""
    for name in (*wanted, *stored):
        shapes = [list(side[name].shape) if name in side else "missing" for side in (stored, wanted)]
        if shapes[0] != shapes[1]:
            return f"{name} is {shapes[0]} in the file, and {shapes[1]} in the network"
    return None
