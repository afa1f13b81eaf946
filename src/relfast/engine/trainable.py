"""A network with its master weights and its optimiser."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from relfast import models
from relfast.engine import half, muon
from relfast.engine.spectral import SpectralNorm
from relfast.models.layers import last
from relfast.recipes.config import Recipe

_FIRST_SCALE, _STEPS_BEFORE_DOUBLING = 1024.0, 1000


def _matrix(weight: Tensor) -> Tensor:
    return last(weight) if weight.ndim == 4 else weight


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor], groups: list[list[str]]) -> None:
    for names in groups:
        torch._foreach_copy_([targets[name] for name in names], [sources[name] for name in names])


class Trainable:
    """Master weights, gradients and Adam's moments each lie in one flat float32 buffer, so that an
    update is a few kernels whatever the number of layers.

    The network itself holds working copies, cast and normalised once after each update.
    """

    def __init__(
        self, network: nn.Module, recipe: Recipe, spectral: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.network = network.to(device).to(memory_format=torch.channels_last)
        self.parameters = list(network.parameters())
        self._recipe = recipe
        self._dtype, wide = dtype, torch.promote_types(dtype, torch.float32)
        # Adam's parameters come first in the buffers, and Muon's after them.
        named = dict(network.named_parameters())
        by_muon = models.hidden_weights(network) if recipe.optimiser == "muon" else []
        layout = [*(name for name in named if name not in by_muon), *by_muon]
        *starts, size = itertools.accumulate((named[name].numel() for name in layout), initial=0)
        self._starts = dict(zip(layout, starts, strict=True))
        self._split = self._starts[by_muon[0]] if by_muon else size
        self.master, self.gradient, self._mean, self._square = (
            torch.zeros(length, dtype=wide, device=device)
            for length in (size, size, self._split, self._split)
        )
        self._updates, self.skipped = torch.zeros((), device=device), torch.zeros((), device=device)
        # float16's small gradients would be flushed to zero, so its losses are multiplied by `scale`.
        self._scaled = dtype == torch.float16
        self.scale = torch.tensor(_FIRST_SCALE if self._scaled else 1.0, device=device)
        self._steady = torch.zeros((), dtype=torch.int32, device=device)

        self._masters, self._gradients = self.views(self.master), self.views(self.gradient)
        self._matrices = [(_matrix(self._masters[name]), _matrix(self._gradients[name])) for name in by_muon]
        self._muon = half.adapted(muon.update, dtype, device)
        kept_wide = models.wide_weights(network)
        for name, parameter in network.named_parameters():
            self._masters[name].copy_(parameter.detach())
            parameter.data = parameter.data.to(wide if name in kept_wide else dtype)
        self.working = {name: parameter.detach() for name, parameter in network.named_parameters()}

        normalised = models.spectral_weights(network, recipe.arch) if spectral else {}
        self.spectral = (
            SpectralNorm(normalised, self._masters, self._gradients, recipe.power_iterations)
            if normalised
            else None
        )
        plain = [name for name in self.working if name not in normalised]
        # A list of one dtype is copied by one kernel.
        groups = ([name for name in plain if (name in kept_wide) == side] for side in (False, True))
        self._groups = [group for group in groups if group]
        self.refresh()

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """A flat buffer as one tensor for each parameter."""
        return {
            name: flat.as_strided(parameter.shape, parameter.stride(), self._starts[name])
            for name, parameter in self.network.named_parameters()
            if self._starts[name] < len(flat)
        }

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
        unscale = self.scale.reciprocal() if self._scaled else self.scale
        torch._amp_foreach_non_finite_check_and_unscale_([self.gradient], self.skipped.zero_(), unscale)
        adam(
            [self.master[: self._split]],
            [self.gradient[: self._split]],
            [self._mean],
            [self._square],
            [],
            [self._updates],
            fused=True,
            found_inf=self.skipped,
            lr=lr,
            beta1=self._recipe.beta1,
            beta2=self._recipe.beta2,
            weight_decay=self._recipe.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        if self._matrices:
            rest = self.gradient[self._split :]
            if self._recipe.weight_decay:
                rest.add_(self.master[self._split :], alpha=self._recipe.weight_decay)
            rest.nan_to_num_(0, 0, 0)
            rate = lr * (1 - self.skipped)
            for weight, gradient in self._matrices:
                self._muon(weight, gradient, rate, self._dtype)
        if self._scaled:
            torch._amp_update_scale_(self.scale, self._steady, self.skipped, 2.0, 0.5, _STEPS_BEFORE_DOUBLING)
        if self.spectral:
            self.spectral.iterate()
        self.refresh()

    @property
    def updates(self) -> int:
        """How many updates were made, and not skipped. This waits for the device."""
        return int(self._updates)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        state = {"updates": self._updates}
        if self._scaled:
            state |= {"scale": self.scale, "steady": self._steady}
        for kind, flat in (("weights", self.master), ("mean", self._mean), ("square", self._square)):
            state |= {f"{kind}.{name}": view for name, view in self.views(flat).items()}
        if self.spectral:
            state |= {f"spectral.{name}": getattr(self.spectral, name) for name in ("u", "v", "sigma")}
        return state
