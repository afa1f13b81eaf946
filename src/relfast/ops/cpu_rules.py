"""Operations for which a CPU has only slow kernels, each recast as a convolution that has a fast one."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.losses.arguments import widen
from relfast.ops import doubling
from relfast.ops.layer_rules import Convolution
from relfast.ops.rule import Rule, aten

_VECTOR = 16  # oneDNN's fast kernels take the channels of a group in blocks of this many.
FEWEST_ELEMENTS = 2**14  # For a smaller result, recasting costs more than it saves.


class PlaneFilter(Convolution):
    """A strided filter of each plane, as in blurred downsampling.

    Its input gradient is ten times as fast with the planes as channels, and in float32.
    """

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        weight, gradient = self.operand().float(), delta.float()
        like = torch.empty_like(self.layer_input()[: len(delta)], dtype=torch.float32)
        shape = like.shape
        if len(weight) == 1:
            gradient, like = (x.reshape(1, -1, *x.shape[2:]) for x in (gradient, like))
            weight = weight.repeat(len(delta), 1, 1, 1)
        settings = (*self.settings[:-1], len(weight), (True, False, False))
        found = aten.convolution_backward.default(gradient, like, weight, None, *settings)[0]
        return (found.reshape(shape).to(delta.dtype),)


class FewChannels(Convolution):
    """DCGAN's first layer, which halves an image."""

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        return (doubling.by_blocks(delta, self.operand().to(delta.dtype)),)


class Polyphase(Convolution):
    """A strided 1-D convolution in narrow groups, as in a vocoder's critic.

    With each phase of the stride as a channel, it has stride 1 and wide groups, and is three times as fast.
    """

    def prepare(self) -> bool:
        (self._stride,), (padding,), *_, groups = self.settings
        self.settings = [(1,), (0,), (1,), False, (0,), groups]
        kernel, length = self.operand().shape[-1], self.layer_input().shape[-1]
        self._weight_padding = (0, -kernel % self._stride)
        needed = (self.shape[-1] - 1) * self._stride + kernel + self._weight_padding[1]
        self._padding = (padding, needed - length - padding)
        return super().prepare()

    def _split(self, x: Tensor, padding: tuple[int, int]) -> Tensor:
        return F.pad(x, padding).unflatten(2, (-1, self._stride)).mT.flatten(1, 2)

    def _merged(self, x: Tensor, padding: tuple[int, int]) -> Tensor:
        return F.pad(x.unflatten(1, (-1, self._stride)).mT.flatten(2), (-padding[0], -padding[1]))

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return super().tangent(self._split(operand, self._weight_padding), self._split(t[0], self._padding))

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        weight = self._split(self.operand(), self._weight_padding)
        return (self._merged(F.conv_transpose1d(delta, weight, groups=self.settings[-1]), self._padding),)

    def weight_gradient(self, operand: Tensor, u: Tensor, delta: Tensor) -> Tensor:
        weight, u = self._split(operand, self._weight_padding), self._split(u, self._padding)
        return self._merged(super().weight_gradient(weight, u, delta), self._weight_padding)


class Doubling(Rule):
    """Bilinear upsampling by two, as in a U-Net. Torch's kernels for it are fast only with channels last."""

    def _filter(self, x: Tensor) -> Tensor:
        return doubling.bilinear_filter(x).expand(x.shape[1], 1, 4, 4)

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        if not t[0].is_contiguous():
            return super().tangent(operand, *t)
        x = F.pad(widen(t[0]), (1, 1, 1, 1), "replicate")
        return F.conv_transpose2d(x, self._filter(x), stride=2, padding=3, groups=x.shape[1])

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        if not delta.is_contiguous():
            return super().input_gradients(delta)
        x = F.pad(delta, (1, 1, 1, 1), "replicate")
        return (F.conv2d(x, self._filter(x), stride=2, groups=x.shape[1]),)


def _is_doubling(rule: Rule) -> bool:
    size, align_corners, *scales = rule.settings
    doubled = tuple(2 * side for side in rule.operation.inputs[0].result.shape[2:])
    return size == doubled and not align_corners and set(scales) <= {None, 2.0}


def faster_rule(rule: Rule) -> type[Rule] | None:
    result = rule.operation.result
    if result.device.type != "cpu" or math.prod(result.shape) < FEWEST_ELEMENTS:
        return None
    has_kernels = result.dtype in (torch.float32, torch.bfloat16)
    if rule.name == "upsample_bilinear2d":
        return Doubling if has_kernels and _is_doubling(rule) else None
    stride, padding, dilation, transposed, _, groups = rule.settings
    if transposed or stride[-1] == 1:
        return None
    outputs, inputs, *kernel = rule.operand().shape
    if len(kernel) == 2 and inputs == 1 and outputs == groups and has_kernels:
        return PlaneFilter if groups == 1 or result.dtype == torch.bfloat16 else None
    is_halving = (*kernel, *stride, *padding, *dilation, groups) == (4, 4, 2, 2, 1, 1, 1, 1, 1)
    if is_halving and doubling.gains(x := rule.layer_input(), inputs):
        is_even = x.shape[2:] == tuple(2 * side for side in result.shape[2:])
        return FewChannels if is_even and x.is_contiguous(memory_format=torch.channels_last) else None
    is_narrow = groups > 1 and inputs % _VECTOR != 0 and inputs * stride[0] % _VECTOR == 0
    return Polyphase if len(kernel) == 1 and is_narrow and dilation == (1,) else None
