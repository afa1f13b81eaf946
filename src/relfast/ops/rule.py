"""What the closed forms need to know of one operation. `rules.py` has the table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relfast.ops import private
from relfast.ops.graph import Edge, Operation

aten = torch.ops.aten


class Rule:
    """One recorded operation. With its gates frozen, it is a linear map J of its inputs, plus a constant.

    Saved tensors are read from the node when they are needed, so autograd still frees them, and still
    notices if one was changed in place.
    """

    is_linear = True  # Otherwise it has only `second_derivative`.
    is_rederived = False  # Whether `second_derivative` is better than autograd's.
    keeps_rows = True  # Whether each row of the result, along dimension 0, comes from its own input rows.
    takes_rows = True  # Whether `tangent` also works on some of the rows.
    operand_has_rows = False  # Whether the operand has a row for each row of the result.
    weight: Edge | None = None  # Set if the operand needs a gradient.
    bias: Edge | None = None  # Set if the constant needs one.

    def __init__(self, operation: Operation, recorded: private.Recording) -> None:
        self.operation, self.node, self.name = operation, operation.edge[0], recorded.operation
        self.shape = operation.result.shape
        self.settings, self._tensors = private.settings(self.node, recorded), recorded.tensors

    def prepare(self) -> bool:
        """Sets the attributes above, and says whether the rule holds for this call."""
        return self.operation.positions == [0] and not self.operation.constants

    def saved(self, index: int) -> Any:
        return getattr(self.node, self._tensors[index])

    def operand(self) -> Any:
        """The saved tensor that J is made of, such as a weight or a gate's signs."""
        return self.saved(0) if self._tensors else None

    def tangent(self, operand: Any, *t: Tensor) -> Tensor:
        """J t, from one t for each input."""
        return getattr(aten, self.name)(t[0], *self.settings)

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        """Jᵀ δ, for each input. A broadcast input's is not yet summed."""
        gradients = self.node(delta)
        if isinstance(gradients, Tensor):
            return (gradients,)
        return [gradients[position] for position in self.operation.positions]

    def layer_input(self) -> Tensor:
        """What the weight multiplied."""
        raise NotImplementedError

    def weight_gradient(self, operand: Tensor, u: Tensor, delta: Tensor) -> Tensor:
        """δ ⊗ u: the weight's gradient, if the layer's input were u."""
        raise NotImplementedError

    def bias_shape(self) -> tuple[int, ...]:
        """The bias's shape as it is broadcast, with as many dimensions as the result."""
        assert self.bias is not None
        shape = private.result(*self.bias).shape
        return (1,) * (len(self.shape) - len(shape)) + shape

    def second_derivative_inputs(self, delta: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        """What `second_derivative` needs besides t, where `value` is Jᵀ δ."""
        return (self.operand().detach(),)

    def second_derivative(self, t: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
        """The gradient of t · Jᵀ δ with respect to δ, and then to each of the inputs."""
        return self.tangent(inputs[0], t), None

    def spares_rows(self, *dimensions: int, of: int | None = None) -> bool:
        """Whether none of these dimensions is the first. `of` is how many there are, if not the input's."""
        count = of or len(self.operation.inputs[0].result.shape)
        return count > 0 and all(dimension % count for dimension in dimensions)

    def inputs_have_rows(self) -> bool:
        """Whether no input is broadcast along dimension 0."""
        shapes = (source.result.shape for source in self.operation.inputs)
        return all(len(shape) == len(self.shape) and shape[:1] == self.shape[:1] for shape in shapes)
