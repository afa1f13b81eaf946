"""Batch norm's second derivative, for which autograd takes dozens of passes over the input."""

from typing import Any

import torch
from torch import Tensor

from relfast.ops.higher_order import differentiable_gradients
from relfast.ops.rule import Rule, aten


class BatchNorm(Rule):
    is_linear, is_rederived = False, True

    def prepare(self) -> bool:
        training, self._eps = self.settings
        return training and self.operation.positions == [0]

    def second_derivative_inputs(self, delta: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        return delta, value.detach(), *(self.saved(index) for index in range(4))

    def second_derivative(self, t: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
        delta, value, z, scale, mean, inverse_std = inputs

        def backward(u: Tensor, z: Tensor, scale: Tensor | None, wanted: tuple[bool, bool, bool]) -> Any:
            if scale is None:  # CUDA's kernels shape the scale's and the bias's gradients after the scale.
                scale = torch.ones_like(mean)
            statistics = (None, None, mean, inverse_std, True, self._eps)
            return aten.native_batch_norm_backward.default(u, z, scale, *statistics, wanted)

        if torch.is_grad_enabled():
            first = lambda u, z, scale: backward(u, z, scale, (True, False, False))[0]  # noqa: E731
            tangent, of_z, of_scale = differentiable_gradients(first, (delta, z, scale), t)
            return tangent, None, None, of_z, of_scale, None, None
        # With x the normalised input, the Jacobian P u = (u − mean u − x mean(u x)) / σ is symmetric.
        # What follows is the gradient of S = scale Σ δ·P t, for each channel.
        count = z.numel() // z.shape[1]
        tangent, t_x, t_sum = backward(t, z, scale, (True, True, True))
        _, delta_x, delta_sum = backward(delta, z, scale, (False, True, True))
        delta_t = (delta * t).sum([0, *range(2, z.ndim)], dtype=mean.dtype)
        of_scale = (delta_t - (delta_sum * t_sum + delta_x * t_x) / count) * inverse_std
        total = of_scale if scale is None else of_scale * scale
        factors = torch.stack([total * inverse_std, t_x, delta_x]) * (inverse_std / -count)
        channels = (-1, *[1] * (z.ndim - 2))
        on_z, on_value, on_tangent = factors.to(z.dtype).view(3, *channels)
        of_z = (z - mean.to(z.dtype).view(channels)).mul_(on_z)
        of_z.addcmul_(value, on_value).addcmul_(tangent, on_tangent)
        return tangent, None, None, of_z, None if scale is None else of_scale, None, None
