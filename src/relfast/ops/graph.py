"""Reads the graph that autograd recorded. It is the truth about what a critic computed, however the
critic was written, and reading it needs no second call of `forward`."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Node = Any  # The attributes of an autograd node depend on its operation.


def nodes(*outputs: Tensor) -> list[Node]:
    """Every node behind `outputs`, each after those that feed it."""
    order, seen = [], set()
    stack = [(output.grad_fn, False) for output in outputs]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source, _ in node.next_functions)
    return order


def kind(node: Node) -> str:
    return type(node).__name__


class Convolution:
    """A recorded convolution's shape, to be applied to other tensors."""

    def __init__(self, node: Node) -> None:
        self.settings = (
            node._saved_stride,
            node._saved_padding,
            node._saved_dilation,
            node._saved_transposed,
            node._saved_output_padding,
            node._saved_groups,
        )

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        return aten.convolution(x, weight, None, *self.settings)

    def input_gradient(self, x: Tensor, weight: Tensor, delta: Tensor) -> Tensor:
        return aten.convolution_backward(delta, x, weight, None, *self.settings, (True, False, False))[0]

    def weight_gradient(self, x: Tensor, weight: Tensor, delta: Tensor) -> Tensor:
        return aten.convolution_backward(delta, x, weight, None, *self.settings, (False, True, False))[1]
