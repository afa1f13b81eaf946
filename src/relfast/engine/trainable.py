"""A network with its master weights, its optimiser and its average."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from relfast.engine.network import Network
from relfast.engine.optimiser import Optimiser, OptimiserState
from relfast.engine.spectral import SpectralNorm
from relfast.system import modules

_FIRST_SCALE, _STEPS_BEFORE_DOUBLING = 1024.0, 1000


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor], groups: list[list[str]]) -> None:
    for names in groups:
        torch._foreach_copy_([targets[name] for name in names], [sources[name] for name in names])


class Trainable:
    """Master weights, gradients and Adam's moments each lie in one flat float32 buffer, so that an
    update is a few kernels whatever the number of layers.

    The module itself holds working copies, cast and normalised once after each update.
    """

    def __init__(
        self,
        network: Network,
        optimiser: Optimiser,
        dtype: torch.dtype,
        device: torch.device,
        averaged: bool = False,
    ) -> None:
        network.place(device)
        self.network, self.module, self._dtype = network, network.module, dtype
        self._named = {name: x for name, x in self.module.named_parameters() if x.requires_grad}
        self.parameters = list(self._named.values())
        wide = torch.promote_types(dtype, torch.float32)

        # Adam's parameters come first in the buffers, and Muon's after them.
        by_muon = [name for name in network.muon if name in self._named and optimiser.muon_iterations]
        layout = [*(name for name in self._named if name not in by_muon), *by_muon]
        *starts, size = itertools.accumulate((self._named[name].numel() for name in layout), initial=0)
        self._starts = dict(zip(layout, starts, strict=True))
        self.master, self.gradient = (torch.zeros(size, dtype=wide, device=device) for _ in range(2))
        self._masters, self._gradients = self.views(self.master), self.views(self.gradient)
        # A row for each output. The columns are in the order of memory, which Muon ignores.
        shapes = [(len(self._named[name]), self._named[name][0].numel()) for name in by_muon]
        split = self._starts[by_muon[0]] if by_muon else size
        self._optimiser = OptimiserState(optimiser, self.master, self.gradient, split, shapes, dtype)

        self.skipped = torch.zeros((), device=device)
        # float16's small gradients would be flushed to zero, so its losses are multiplied by `loss_scale`.
        self._scaled = dtype == torch.float16
        self.loss_scale = torch.tensor(_FIRST_SCALE if self._scaled else 1.0, device=device)
        self._steady = torch.zeros((), dtype=torch.int32, device=device)

        for name, parameter in self._named.items():
            self._masters[name].copy_(parameter.detach())
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(wide if name in network.float32 else network.input_dtype(dtype))
        self.working = {name: parameter.detach() for name, parameter in self._named.items()}

        self.spectral = None
        if network.spectral:
            self.spectral = SpectralNorm(
                network.spectral, self._masters, self._gradients, network.power_iterations
            )
        # A list of one dtype is copied by one kernel.
        groups: dict[torch.dtype, list[str]] = {}
        for name, weight in self.working.items():
            if name not in network.spectral:
                groups.setdefault(weight.dtype, []).append(name)
        self._groups = list(groups.values())
        self.refresh()
        self.average = self.effective().clone() if averaged else None

    def __call__(self, x: Tensor | list[Tensor], labels: Tensor | None = None) -> Any:
        return self.network(self._dtype, x, labels)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """A flat buffer as one tensor for each parameter that is trained."""
        return {
            name: flat.as_strided(parameter.shape, parameter.stride(), self._starts[name])
            for name, parameter in self._named.items()
            if self._starts[name] < len(flat)
        }

    def buffers(self) -> dict[str, Tensor]:
        """The module's buffers and frozen parameters."""
        return {name: x for name, x in modules.tensors(self.module).items() if name not in self._named}

    def refresh(self) -> None:
        """Derive the working copies from the state."""
        _copy(self.working, self._masters, self._groups)
        if self.spectral:
            self.spectral.normalise(self.working)

    def effective(self) -> Tensor:
        """The weights that the network applies, flat and not rounded."""
        if not self.spectral:
            return self.master
        flat = self.master.clone()
        self.spectral.normalise(self.views(flat))
        return flat

    def result(self) -> dict[str, Tensor]:
        """What training has made, for a copy of the module: the average, if one is kept, and the buffers."""
        return self.views(self.effective() if self.average is None else self.average) | self.buffers()

    def collect(self, gradients: Sequence[Tensor], add: bool) -> None:
        """Take the working copies' gradients, perhaps adding them to those of earlier micro-batches."""
        earlier = self.gradient.clone() if add else None
        named = dict(zip(self.working, gradients, strict=True))
        _copy(self._gradients, named, self._groups)
        if self.spectral:
            self.spectral.backward(named)
        if earlier is not None:
            self.gradient.add_(earlier)

    def update(self, lr: Tensor) -> None:
        """One step of the optimiser. A non-finite gradient changes no weight."""
        if self._scaled:
            self.gradient.div_(self.loss_scale)
        self._optimiser.update(lr, self.skipped)
        if self._scaled:
            torch._amp_update_scale_(
                self.loss_scale, self._steady, self.skipped, 2.0, 0.5, _STEPS_BEFORE_DOUBLING
            )
        if self.spectral:
            self.spectral.iterate()
        self.refresh()

    def move_average(self, share: Tensor) -> None:
        if self.average is not None:
            self.average.lerp_(self.effective(), share)

    @property
    def updates(self) -> int:
        """How many updates were made, and not skipped. This waits for the device."""
        return int(self._optimiser.updates)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds, but for the average."""
        optimiser = self._optimiser
        state = {"updates": optimiser.updates}
        if self._scaled:
            state |= {"scale": self.loss_scale, "steady": self._steady}
        for kind, flat in (("weights", self.master), ("mean", optimiser.mean), ("square", optimiser.square)):
            state |= {f"{kind}.{name}": view for name, view in self.views(flat).items()}
        if self.spectral:
            state |= {f"spectral.{name}": getattr(self.spectral, name) for name in ("u", "v", "sigma")}
        return state | {f"buffers.{name}": buffer for name, buffer in self.buffers().items()}
