"""Reads the graph that autograd recorded. It is the truth about what a critic computed, however the
critic was written, and reading it needs no second call of `forward`."""

from collections.abc import Sequence

from torch import Tensor

from relfast.ops import private
from relfast.ops.private import Node

Edge = tuple[Node, int]  # A node, and which of its operation's results is meant.


class Operation:
    """One result of one operation that depends on the samples."""

    __slots__ = ("_result", "arguments", "constants", "edge", "inputs", "is_trained", "positions")

    def __init__(self, edge: Edge, arguments: Sequence[Edge]) -> None:
        self.edge, self.arguments = edge, arguments
        self.inputs: list[Operation] = []  # The arguments that depend on the samples.
        self.positions: list[int] = []  # Where those stand among all arguments.
        self.constants: list[int] = []  # Where the others stand that need a gradient, such as weights.
        self.is_trained = False  # Whether this operation or one before it has such an argument.
        self._result: private.Result | None = None

    @property
    def result(self) -> private.Result:
        if self._result is None:
            self._result = private.result(*self.edge)
        return self._result


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class Graph:
    """The operations from a leaf `x` to the logits."""

    def __init__(self, logits: Sequence[Tensor], x: Tensor) -> None:
        self.start: Operation | None = None  # That of `x` itself.
        self.operations: list[Operation] = []  # Each after those that feed it.
        self.leaves: list[Tensor] = []  # All but `x`.
        found: dict[Edge, Operation | None] = {(None, 0): None}
        stack = [edge_of(scale) for scale in logits]
        while stack:
            edge = stack[-1]
            if edge in found:
                stack.pop()
                continue
            arguments = edge[0].next_functions
            if unread := [argument for argument in arguments if argument not in found]:
                stack += unread
            else:
                found[edge] = self._operation(edge, arguments, found) if arguments else self._leaf(edge, x)
        self.outputs = [found[edge_of(scale)] for scale in logits]

    def _leaf(self, edge: Edge, x: Tensor) -> Operation | None:
        leaf = private.leaf(edge[0])
        if leaf is x:
            self.start = Operation(edge, ())
            return self.start
        if leaf is not None:
            self.leaves.append(leaf)
        return None

    def _operation(
        self, edge: Edge, arguments: Sequence[Edge], found: dict[Edge, Operation | None]
    ) -> Operation | None:
        operation = Operation(edge, arguments)
        for position, argument in enumerate(arguments):
            if (source := found[argument]) is not None:
                operation.inputs.append(source)
                operation.positions.append(position)
                operation.is_trained |= source.is_trained
            elif argument[0] is not None:
                operation.constants.append(position)
                operation.is_trained = True
        if not operation.inputs:
            return None
        self.operations.append(operation)
        return operation
