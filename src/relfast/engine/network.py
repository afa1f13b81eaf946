"""A module, and how it is to be run and trained."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from relfast.losses.twice import map_tensors
from relfast.system.errors import UserError


def _one_output_layers(module: nn.Module) -> Iterator[str]:
    """Nothing anchors a relativistic critic's logits, and at -11 bfloat16 moves in steps of 0.06."""
    for name, parameter in module.named_parameters():
        if parameter.ndim >= 2 and len(parameter) == 1 < parameter.numel():
            layer = _layer_of(module, name)
            is_innermost = all(child == "parametrizations" for child, _ in layer.named_children())
            if is_innermost and name.rpartition(".")[2] in ("weight", "weight_orig", "weight_v", "original"):
                yield name


def _matrices(module: nn.Module) -> Iterator[str]:
    """The weights that map vectors to vectors. A table of embeddings is not one."""
    for name, parameter in module.named_parameters():
        is_matrix = parameter.ndim >= 2 and 1 < len(parameter) < parameter.numel()
        if is_matrix and not isinstance(_layer_of(module, name), nn.Embedding | nn.EmbeddingBag):
            yield name


def _layer_of(module: nn.Module, parameter: str) -> nn.Module:
    path = parameter.split(".")[:-1]
    if "parametrizations" in path:
        path = path[: path.index("parametrizations")]
    return functools.reduce(getattr, path, module)


def _said(module: nn.Module, method: str, default: Callable[[nn.Module], Iterator[str]]) -> list[str]:
    """The parameters that the module's own method lists, as names or as themselves."""
    if not hasattr(module, method):
        return list(default(module))
    names: dict[object, str] = {}
    for name, parameter in module.named_parameters():
        names[name] = names[id(parameter)] = name
    said = list(getattr(module, method)())
    keys = [each if isinstance(each, str) else id(each) for each in said]
    for key, each in zip(keys, said, strict=True):
        if key not in names:
            what = repr(each) if isinstance(each, str) else f"a {type(each).__name__}"
            raise UserError(f"{type(module).__name__}.{method}() lists {what}, which is not its parameter")
    return list(dict.fromkeys(names[key] for key in keys))


def _in_float32(forward: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class Network:
    """`Network.of(module)` suits any module."""

    module: nn.Module
    float32: Collection[str]  # The parameters that stay out of half precision.
    muon: Sequence[str]  # Those that Muon may take.
    # Otherwise the module is given half-precision weights and inputs, which saves a cast in every pass.
    autocast: bool = True
    channels_last_weights: bool = True
    channels_last_inputs: bool = True
    spectral: Mapping[str, bool] = field(default_factory=dict)  # With whether each weight is transposed.
    power_iterations: int = 1
    # Whether it is a list of heads that share no weights, one for each of the frozen stage's outputs.
    has_heads: bool = False
    may_be_random: bool = True
    untraceable: str | None = None  # What it does that a compiled or replayed step would leave out.

    @classmethod
    def of(cls, module: nn.Module, **options: Any) -> "Network":
        float32 = _said(module, "float32_parameters", _one_output_layers)
        muon = _said(module, "muon_parameters", _matrices)
        for name, parameter in module.named_parameters():
            if parameter.ndim < 2 and name in muon:
                raise UserError(f"{type(module).__name__}.muon_parameters() lists {name}, which is no matrix")
        return cls(module=module, float32=float32, muon=muon, **options)

    def place(self, device: torch.device) -> None:
        """Moves the module to the device, and lays its tensors out for training."""
        self.module.to(device)
        for tensor in (*self.module.parameters(), *self.module.buffers()):
            if tensor.ndim == 4 and self.channels_last_weights:
                tensor.data = tensor.data.clone(memory_format=torch.channels_last)
            else:
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)

    def input_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype, torch.float32) if self.autocast else dtype

    @contextlib.contextmanager
    def _autocasting(self, dtype: torch.dtype, device_type: str) -> Iterator[None]:
        layers = {_layer_of(self.module, name) for name in self.float32}
        layers = {layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)}
        own_forwards = {layer: vars(layer).get("forward") for layer in layers}
        try:
            # Hooks would do too, but the module would keep them, and the closed form avoids hooked critics.
            for layer in layers:
                layer.forward = functools.partial(_in_float32, layer.forward, device_type)
            # A cached cast would be stale in a replayed graph.
            with torch.autocast(device_type, dtype, cache_enabled=False):
                yield
        finally:
            for layer, forward in own_forwards.items():
                del layer.forward
                if forward:
                    layer.forward = forward

    def __call__(self, dtype: torch.dtype, x: Tensor | list[Tensor], labels: Tensor | None = None) -> Any:
        """The module's output, computed in this precision."""
        if not self.channels_last_inputs:
            # With one channel, `contiguous` would leave strides that convolutions take for channels-last.
            x = map_tensors(lambda each: each.clone(memory_format=torch.contiguous_format), x)
        inputs = (x,) if labels is None else (x, labels)
        if not self.autocast or dtype not in (torch.bfloat16, torch.float16):
            return self.module(*inputs)
        with self._autocasting(dtype, (x if isinstance(x, Tensor) else x[0]).device.type):
            return self.module(*inputs)
