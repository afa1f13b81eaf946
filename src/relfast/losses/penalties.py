"""Where each penalty is taken, and its finite-difference estimate."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from relfast.losses import arguments
from relfast.losses.names import MIXED, PENALTIES
from relfast.system.errors import UserError


def penalised(real: Tensor, fake: Tensor | None, kind: str, mix: Tensor | None = None) -> list[Tensor]:
    """The batches at which a penalty takes the critic's gradient. `mix` is ε, one for each sample."""
    arguments.check_images(real, fake, kind)
    if fake is None:
        return [real]
    if MIXED not in PENALTIES[kind].batches:
        return [(real, fake)[batch] for batch in PENALTIES[kind].batches]
    if mix is None:
        mix = torch.rand(len(real), device=real.device)
    mix = mix.reshape(-1, *[1] * (real.ndim - 1))
    return [(mix * real + (1 - mix) * fake).to(torch.promote_types(real.dtype, fake.dtype))]


def slopes(before: Sequence[Tensor], after: Sequence[Tensor], count: int, noise_scale: float) -> Tensor:
    """(C(x + σε) − C(x)) / σ for each sample. For a small σ and Gaussian ε, its mean square is ‖g‖²."""
    changes = []
    for a, b in zip(before, after, strict=True):
        if a.shape[:1] != (count,):
            raise UserError(f"noise_scale needs logits with the {count} samples first, not {list(a.shape)}")
        changes.append((arguments.widen(b) - arguments.widen(a)).reshape(count, -1).sum(1))
    return sum(changes[1:], changes[0]) / noise_scale


class RandomState:
    """Lets a later call of the critic draw the augmentation and dropout that the next one will.

    A finite difference between two different draws would measure the draws, and not the slope.
    """

    def __init__(self, device: torch.device) -> None:
        # A generator's state cannot be read while a CUDA graph is captured.
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self._device, self._devices = device, [] if device.type == "cpu" or capturing else [device]
        self._module = torch.get_device_module(device)
        self._cpu = torch.get_rng_state()
        self._states = [self._module.get_rng_state(each) for each in self._devices]

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices, device_type=self._device.type):
            torch.set_rng_state(self._cpu)
            for device, state in zip(self._devices, self._states, strict=True):
                self._module.set_rng_state(state, device)
            yield
