"""Lets a hand-written backward pass be differentiated again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Any], upstream: Tensor
) -> list[Tensor | None]:
    """The partial derivatives of `function`, by autograd, with their graph."""
    # One input may have been computed from another. Fresh views keep those paths out of the result.
    views = [x.view_as(x) if x is not None and x.requires_grad else x for x in inputs]
    wanted = [x for x in views if x is not None and x.requires_grad]
    found = iter(
        torch.autograd.grad(function(*views), wanted, upstream, create_graph=True, allow_unused=True)
    )
    return [next(found) if x is not None and x.requires_grad else None for x in views]
