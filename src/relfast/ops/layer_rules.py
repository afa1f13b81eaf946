"""The rules for operations that may have weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relfast.ops.rule import Rule, aten


class Layer(Rule):
    """An operation that is linear in its input, and also in its operand: a weight, or a fixed filter."""

    _side = 0  # Which of the two factors is the input.

    def _take_arguments(self, first_factor: int = 0, bias: int | None = None) -> bool:
        """Finds the weight and the bias. Just one factor may depend on the samples."""
        operation = self.operation
        self._side = operation.positions[0] - first_factor
        if len(operation.positions) > 1 or self._side not in (0, 1):
            return False
        if (weight := first_factor + 1 - self._side) in operation.constants:
            self.weight = operation.arguments[weight]
        if bias is not None and bias in operation.constants:
            self.bias = operation.arguments[bias]
        return True

    def operand(self) -> Tensor:
        return self.saved(1 - self._side)

    def layer_input(self) -> Tensor:
        return self.saved(self._side)


class Convolution(Layer):
    # Autograd's weight gradient is a dilated convolution, with batch and channels swapped.
    is_rederived = True

    def prepare(self) -> bool:
        return self._take_arguments(bias=2) and self._side == 0

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return torch.convolution(t[0], operand, None, *self.settings)

    def _backward(self, delta: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, bool, bool]) -> Any:
        return aten.convolution_backward.default(delta, x, weight, None, *self.settings, wanted)

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        x = self.layer_input()  # It gives only the shape and the memory format.
        x = x if len(x) == len(delta) else x[: len(delta)]
        return self._backward(delta, x, self.operand(), (True, False, False))[:1]

    def weight_gradient(self, operand: Tensor, u: Tensor, delta: Tensor) -> Tensor:
        return self._backward(delta, u, operand, (False, True, False))[1]

    def bias_shape(self) -> tuple[int, ...]:
        return (1, self.shape[1], *[1] * (len(self.shape) - 2))

    def second_derivative_inputs(self, delta: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        return self.operand(), None if self.weight is None else delta

    def second_derivative(self, t: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
        weight, delta = inputs
        return (
            self.tangent(weight, t),
            None if delta is None else self.weight_gradient(weight, t, delta),
            None,
        )


class MatrixProduct(Layer):
    def prepare(self) -> bool:
        if self.name == "addmm":
            return self._take_arguments(1, bias=0) and self._side == 0 and self.settings == [1, 1]
        self.operand_has_rows = self.name == "bmm"
        return self._take_arguments() and (self._side == 0 or self.name == "bmm")

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return operand @ t[0] if self._side else t[0] @ operand

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        return (self.tangent(self.operand().mT, delta),)

    def weight_gradient(self, operand: Tensor, u: Tensor, delta: Tensor) -> Tensor:
        # A linear layer's operand is its weight transposed, so this comes out in the weight's own layout.
        return delta @ u.mT if self._side else (delta.mT @ u).mT


class VectorProduct(Layer):
    def prepare(self) -> bool:
        return self._take_arguments() and self._side == 0

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return t[0] @ operand

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        return (torch.outer(delta, self.operand()),)

    def weight_gradient(self, operand: Tensor, u: Tensor, delta: Tensor) -> Tensor:
        return delta @ u


class Product(Layer):
    """A gain, a mask, or a class's embedding."""

    def prepare(self) -> bool:
        if not self._take_arguments():
            return False
        shape = self.operand().shape
        self.keeps_rows = self.inputs_have_rows()
        self.operand_has_rows = len(shape) == len(self.shape) > 0 and shape[0] > 1
        return True

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return t[0] * operand

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        return (delta * self.operand(),)

    def weight_gradient(self, operand: Tensor, u: Tensor, delta: Tensor) -> Tensor:
        return (u * delta).sum_to_size(operand.shape)


class LearntGate(Layer):
    """PReLU."""

    takes_rows = False

    def prepare(self) -> bool:
        return self._take_arguments() and self._side == 0

    def tangent(self, operand: Tensor, *t: Tensor) -> Tensor:
        return torch.where(self.layer_input() > 0, t[0], t[0] * operand)

    def input_gradients(self, delta: Tensor) -> Sequence[Tensor]:
        return (self.tangent(self.operand(), delta),)

    def weight_gradient(self, operand: Tensor, u: Tensor, delta: Tensor) -> Tensor:
        return torch.where(self.layer_input() > 0, 0, u * delta).sum_to_size(operand.shape)


class Sum(Rule):
    """A residual connection, or a bias that is added by hand."""

    def prepare(self) -> bool:
        operation = self.operation
        self._factors = (1, -self.settings[0] if self.name == "sub" else self.settings[0])
        self.keeps_rows = self.inputs_have_rows()
        if operation.constants:
            self.bias = operation.arguments[operation.constants[0]]
        return all(self._factors[position] == 1 for position in operation.constants)

    def tangent(self, operand: None, *t: Tensor) -> Tensor:
        if len(t) == 2:
            return t[0].add(t[1], alpha=self._factors[1])
        factor = self._factors[self.operation.positions[0]]
        if factor == 1 and self.operation.inputs[0].result.shape == self.shape:
            return t[0]
        rows = t[0].shape[:1] if self.keeps_rows and self.shape else self.shape[:1]
        return (t[0] if factor == 1 else t[0] * factor).expand((*rows, *self.shape[1:]))
