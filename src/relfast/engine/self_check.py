"""Compares the fused kernels with the reference, and a faster step with an eager one."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from relfast import reference
from relfast.engine import half
from relfast.engine.step import Step
from relfast.ops import augment, convolutions, plain_augment, winograd
from relfast.ops.losses import discriminator_loss
from relfast.ops.matrices import Layout
from relfast.ops.norm_penalty import gradient_norm_penalty

_OPS: dict[str, Callable[..., Tensor]] = {
    "discriminator_loss": discriminator_loss,
    "gradient_norm_penalty": gradient_norm_penalty,
}
# Between them they have every family and every form, and the sizes reach each way of launching.
_LOSSES = {"rasgan": (33, 4100), "rlsgan": (33, 4100), "hinge": (33,), "wgan": (33,)}
_GRADIENT_SHAPES = [(2, 3, 5, 7), (5, 3, 40, 41)]
_IMAGE_SHAPES = [(2, 1, 9, 12), (4, 3, 44, 48)]
_SPLIT, _MATRICES, _GROUPINGS = 3, [(5, 9), (70, 40)], ([[0], [1]], [[1, 0]])

_CHECKED_STEP = 20  # Not one that a compiler or a capture has seen.
_TF32_EPSILON = 2**-10
# A step may be off by this many times what rounding does to it, and by this share of its size besides.
_ROUNDINGS, _SHARE = 4, 0.01


def _kernel_cases(dtype: torch.dtype, stream: torch.Generator) -> Iterator[tuple[str, list[Tensor], list]]:
    """Each op's name, its tensors and its other arguments. A run's logits are always float32."""
    for loss, sizes in _LOSSES.items():
        for size in sizes:
            real, fake = 2 * torch.randn(2, size, generator=stream)
            yield "discriminator_loss", [real + 1, fake], [loss]
    for each in dict.fromkeys([torch.float32, dtype]):
        for shape in _GRADIENT_SHAPES:
            yield "gradient_norm_penalty", [torch.randn(shape, generator=stream).to(each)], []


@torch.enable_grad()
def _value_and_gradients(op: Callable[..., Tensor], tensors: list[Tensor], rest: list[Any]) -> list[Tensor]:
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    value = op(*tensors, *rest)
    return [x.detach().cpu().double() for x in (value, *torch.autograd.grad(-1.5 * value, tensors))]


@torch.enable_grad()
def _augmented(op: Callable[..., Tensor], like: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
    """Reals, fakes, and the gradient at the fakes."""
    stream = torch.Generator().manual_seed(0)
    uniforms = torch.rand(shape[0], 2 * plain_augment.UNIFORMS, generator=stream).to(like.device)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=stream).to(like.device)
    reals = op(pixels, uniforms, plain_augment.KINDS, like.dtype, flips=True)
    x = (pixels.to(like) / 256).requires_grad_()  # Every precision holds these exactly.
    fakes = op(x, uniforms, plain_augment.KINDS, like.dtype, first=plain_augment.UNIFORMS)
    return [y.detach().cpu().double() for y in (reals, fakes, *torch.autograd.grad(fakes, x, x.detach()))]


def _moved_matrices(like: Tensor, groups: list[list[int]], plain: bool) -> list[Tensor]:
    """The slots, the weights, and whether a finite gradient and then another were skipped."""
    layout = Layout(_SPLIT, _MATRICES, groups, like.device)
    gather, descend = (
        (layout.plain_gather, layout.plain_descend) if plain else (layout.gather, layout.descend)
    )
    gradient = torch.randn(
        _SPLIT + sum(map(math.prod, _MATRICES)), generator=torch.Generator().manual_seed(0)
    )
    gradient = gradient.to(like.device, torch.promote_types(like.dtype, torch.float32))
    slots, weights, skipped = like.new_zeros(layout.slots), gradient.clone(), gradient.new_ones(2).float()
    gather(gradient, slots, skipped[0])
    descend(weights, slots, skipped.new_ones(()))
    gather(gradient.log(), slots.clone(), skipped[1].zero_())
    return [x.cpu().double() for x in (slots, weights, skipped)]


@torch.enable_grad()
def _convolved(stride: int, dtype: torch.dtype) -> list[Tensor]:
    """A result and its gradients. In float64 they come from torch's own kernels."""
    stream = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(shape, generator=stream).to(dtype, memory_format=torch.channels_last).requires_grad_()
        for shape in ((3, 32, 8 * stride, 7 * stride), (96, 32, stride + 2, stride + 2))
    )
    with convolutions.faster():
        y = torch.conv2d(x, weight, None, stride, 1)
        return [each.detach().double() for each in (y, *torch.autograd.grad(y, [x, weight], y.detach()))]


def _comparisons(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, torch.dtype, list, list]]:
    for name, tensors, rest in _kernel_cases(dtype, torch.Generator().manual_seed(0)):
        actual = _value_and_gradients(_OPS[name], [x.to(device) for x in tensors], rest)
        expected = _value_and_gradients(getattr(reference, name), [x.double() for x in tensors], rest)
        yield " ".join([name, *rest]), tensors[0].dtype, actual, expected
    for each in dict.fromkeys([torch.float32, dtype]):
        for shape in _IMAGE_SHAPES:
            actual = _augmented(augment.augmented, torch.empty(0, dtype=each, device=device), shape)
            expected = _augmented(plain_augment.augmented, torch.empty(0, dtype=torch.float64), shape)
            yield "augmentation", each, actual, expected
        for groups in _GROUPINGS:
            actual = _moved_matrices(torch.empty(0, dtype=each, device=device), groups, plain=False)
            expected = _moved_matrices(torch.empty(0, dtype=torch.float64), groups, plain=True)
            yield "the optimiser", each, actual, expected
    if device.type == "cpu" and half.multiplies_in_float32(dtype, device) and winograd.available():
        for stride in (1, 2):
            actual, expected = _convolved(stride, torch.float32), _convolved(stride, torch.float64)
            yield "a convolution", torch.float32, actual, expected


def kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Where the fused ops differ from the reference, which runs on the CPU in float64."""
    for name, precision, actual, expected in _comparisons(device, dtype):
        tolerance = max(1e-4, torch.finfo(precision).eps)
        for ours, theirs in zip(actual, expected, strict=True):
            error = ((ours - theirs).abs().max() / theirs.abs().max()).item()
            if not error <= tolerance:  # NaN fails too.
                return f"{name} differs from the reference by {error:.1%}"
    return None


def _copy(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in state.items()}


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()


class EagerStep:
    """What one eager step does. It changes the step's state, so it belongs in a rehearsal.

    No fixed tolerance would do: half precision, Muon and Adam's first steps magnify rounding, by amounts that
    change through a run. So the step is taken again with each weight moved by about one rounding, and what
    that changes is the measure.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        # Layers that start at zero would hide what is behind them, and float16's first scale may overflow.
        for number in range(_CHECKED_STEP - 1):
            step.seek(number)
            step()
            if not step.skipped():
                break
        self._start = _copy(step.state())
        self._expected = self._effects(step, self._start, _CHECKED_STEP)
        overflowed = step.skipped()
        rounded = self._effects(step, self._nudged(), _CHECKED_STEP)
        # At the edge of an overflow, a step that is right may skip an update or not.
        names = ["losses and logits"] if overflowed or step.skipped() else list(rounded)
        self.limits = {
            name: _ROUNDINGS * _norm(rounded[name] - self._expected[name])
            + _SHARE * _norm(self._expected[name])
            for name in names
        }

    def _nudged(self) -> dict[str, Tensor]:
        size = max(torch.finfo(self._step.dtype).eps, _TF32_EPSILON)
        stream = torch.Generator(self._step.device).manual_seed(0)
        state = _copy(self._start)
        for name, tensor in state.items():
            if ".weights." in name:
                tensor.mul_(torch.empty_like(tensor).uniform_(1 - size, 1 + size, generator=stream))
        return state

    def _effects(
        self, launch: Callable[[], None], start: Mapping[str, Tensor], number: int
    ) -> dict[str, Tensor]:
        step = self._step
        step.load(start)
        step.history.rows.zero_()
        step.seek(number)
        launch()
        effects = {"losses and logits": step.history.rows.clone()}
        for role, network in (("critic", step.critic), ("generator", step.generator)):
            effects[f"{role}'s gradient"] = network.gradient.clone()
            changes = [
                (weight - start[f"{role}.weights.{name}"]).flatten()
                for name, weight in network.views(network.master).items()
            ]
            effects[f"{role}'s update"] = torch.cat(changes)
            for name, buffer in network.buffers().items():
                effects[f"{role}'s {name}"] = buffer.double() - start[f"{role}.buffers.{name}"].double()
        return effects

    def errors(self, launch: Callable[[], None]) -> dict[str, float]:
        """How far each effect of the step that `launch` takes is from the eager step's."""
        self._effects(launch, self._start, _CHECKED_STEP - 1)  # A stale replay may be right the first time.
        effects = self._effects(launch, self._start, _CHECKED_STEP)
        return {name: _norm(effects[name] - self._expected[name]) for name in self.limits}

    def disagreement(self, launch: Callable[[], None]) -> str | None:
        for name, error in self.errors(launch).items():
            if math.isfinite(self.limits[name]) and not error <= self.limits[name]:
                return f"it disagrees with an eager step about the {name}"
        return None
