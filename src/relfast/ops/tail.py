"""Decides which of a critic's operations get the closed form. This is the only place that does."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from relfast.ops import private
from relfast.ops.graph import Edge, Graph, Operation, edge_of
from relfast.ops.layer_rules import Convolution, Layer, MatrixProduct
from relfast.ops.rule import Rule
from relfast.ops.rules import RULES, rule_for

Use = Literal["loss and penalty", "penalty", "one batch"]
# With fewer multiplications than this, not counting a kernel's taps, a tail saves less than its Python costs.
FEWEST_PRODUCTS = 2**23


class Tail:
    """The last operations of a critic: all those after which it is piecewise linear. Often that is all of it.

    Attributes:
        rules: The tail's operations, each after those that feed it.
        entries: What the tail reads: the samples, or results of the operations before it.
        head: The operations before it.
        scales: For an operation whose loss gradient is w·δ, which scale's w that is. This holds where each
            row affects one logit alone. The other operations need a second backward pass.
        obstacle: Why the tail is no longer.
        mixing: Why some weights of the tail need the second backward pass.
    """

    def __init__(self, logits: Sequence[Tensor], x: Tensor, start: private.Moment, use: Use) -> None:
        """`start` is a moment before the critic was called."""
        self.graph, self._start = Graph(logits, x), start
        self.is_hooked = start.has_later_hooks()
        self.obstacle: str | None = "a hook on a tensor or module" if self.is_hooked else None
        self.mixing: str | None = None
        self.bias_leaves: dict[Edge, list[Tensor]] = {}
        is_wanted = not self.is_hooked and (use == "one batch" or self._is_worthwhile(use))
        self.rules = self._linear_rules() if is_wanted else {}
        self.entries = self._find_entries(x)
        self.head = [operation for operation in self.graph.operations if operation not in self.rules]
        self.scales = self._find_scales(logits)

    def _is_worthwhile(self, use: Use) -> bool:
        """A quick look, at the operations' names and shapes alone."""
        products, has_convolution, excluded, obstacle = 0, False, set(), None
        for operation in reversed(self.graph.operations):
            name = None if operation in excluded else private.operation_of(operation.edge[0])
            if name is None or not RULES[name].is_linear:
                if obstacle is None and operation.is_trained:
                    obstacle = private.operation_name(operation.edge[0])
                excluded.update(operation.inputs)
            elif RULES[name] in (Convolution, MatrixProduct):
                has_convolution |= RULES[name] is Convolution
                channels = operation.inputs[0].result.shape[1 if RULES[name] is Convolution else -1]
                products += math.prod(operation.result.shape) * channels
        if obstacle is None:
            worthwhile = has_convolution or products >= FEWEST_PRODUCTS
        else:  # The layers before the tail go one by one, and for a penalty alone that way is as good.
            worthwhile = use == "loss and penalty" and products >= FEWEST_PRODUCTS
        if not worthwhile:
            self.obstacle = obstacle or "layers too small to gain"
        return worthwhile

    def _linear_rules(self) -> dict[Operation, Rule]:
        rules, excluded = {}, set()
        for operation in reversed(self.graph.operations):
            if operation not in excluded:
                rule = rule_for(operation)
                if rule is not None and rule.is_linear and self._reaches_bias(rule):
                    rules[operation] = rule
                    continue
                self._blame(operation)
            excluded.update(operation.inputs)
        return dict(reversed(rules.items()))

    def _blame(self, operation: Operation) -> None:
        if self.obstacle is None:
            self.obstacle = private.operation_name(operation.edge[0])

    def _reaches_bias(self, rule: Rule) -> bool:
        """Autograd saves no bias, so its gradient is handed to the leaves that it was computed from.

        That would bypass a tensor that the caller made, and would run a leaf's hooks twice.
        """
        if rule.bias is None or rule.bias in self.bias_leaves:
            return True
        leaves, stack, seen = [], [rule.bias[0]], {None}
        while stack:
            if (node := stack.pop()) in seen:
                continue
            seen.add(node)
            if (leaf := private.leaf(node)) is not None:
                if private.has_hooks(leaf) and node is not rule.bias[0]:
                    return False
                leaves.append(leaf)
            elif self._start.precedes(node) or private.is_cast(node):  # Autocast keeps its casts for a while.
                stack += [source for source, _ in node.next_functions]
            else:
                return False
        self.bias_leaves[rule.bias] = leaves
        return True

    def _find_entries(self, x: Tensor) -> dict[Operation, Tensor]:
        """An entry must be a tensor that autograd saved, so the tail shrinks until each is one."""
        start, rules = self.graph.start, self.rules
        if rules and len(rules) == len(self.graph.operations):
            assert start is not None
            return {start: x}
        inputs = (rule.layer_input() for rule in rules.values() if isinstance(rule, Layer))
        tensors = {edge_of(tensor): tensor for tensor in inputs if tensor is not None}
        if start is not None:
            tensors[start.edge] = x
        while True:
            count = len(rules)
            for operation in list(rules):
                if any(source not in rules and source.edge not in tensors for source in operation.inputs):
                    del rules[operation]
            for operation in reversed(self.graph.operations):
                if operation not in rules:
                    for source in operation.inputs:
                        rules.pop(source, None)
            if len(rules) == count:
                break
        sources = (source for operation in rules for source in operation.inputs if source not in rules)
        return {source: tensors[source.edge] for source in sources}

    def _find_scales(self, logits: Sequence[Tensor]) -> dict[Operation, int]:
        offered: dict[Operation | None, set[int | None]] = {}
        for scale, output in enumerate(self.graph.outputs):
            offered.setdefault(output, set()).add(scale)
        scales = {}
        for operation, rule in reversed(self.rules.items()):
            found, *others = offered[operation]
            if found is not None and not others and self._keeps_logits_apart(rule, logits[found].numel()):
                scales[operation] = found
            elif self.mixing is None and operation.is_trained and found is not None:
                self.mixing = self._cause_of_mixing(rule, logits[found], bool(others))
            for source in operation.inputs:
                offered.setdefault(source, set()).add(scales.get(operation))
        return scales

    @staticmethod
    def _keeps_logits_apart(rule: Rule, logits: int) -> bool:
        shapes = [rule.shape, *(source.result.shape for source in rule.operation.inputs)]
        return rule.keeps_rows and all(shape and shape[0] % logits == 0 for shape in shapes)

    @staticmethod
    def _cause_of_mixing(rule: Rule, logits: Tensor, is_shared: bool) -> str:
        if is_shared:
            return "layers that several outputs share"
        if logits.ndim > 1 and logits.numel() > len(logits):
            return "several logits for each sample"
        return private.operation_name(rule.node)

    @property
    def has_one_backward_pass(self) -> bool:
        return all(operation in self.scales for operation in self.graph.operations if operation.is_trained)

    @property
    def takes_any_rows(self) -> bool:
        """Whether every operation treats each sample alone, so that batches can go through as one."""
        rules = self.rules.values()
        return (
            len(self.graph.outputs) == 1
            and 0 < len(self.scales) == len(self.graph.operations)
            and all(rule.takes_rows and (rule.bias is None or rule.bias_shape()[0] == 1) for rule in rules)
        )
