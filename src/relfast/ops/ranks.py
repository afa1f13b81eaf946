"""A mean over every rank's logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from relfast.losses.arguments import widen


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss depends on this rank's logits.
        return _Sum.apply(upstream, ctx.group), None


def mean_over_ranks(logits: Tensor, group: Any = None) -> Tensor:
    """The mean of the logits of all ranks of a process group. Pass it as a loss's `mean`.

    Every rank must make the same calls, forward and backward.
    """
    total = widen(logits).sum()
    total, count = _Sum.apply(torch.stack([total, torch.full_like(total, logits.numel())]), group)
    return total / count
