"""Loss and penalty gradients of a piecewise-linear critic, from one pass over all its batches.

Write layer l as z = W a + b. One backward pass, with seed 1 on every logit, gives δ = ∂C/∂z for each
layer and g = ∂C/∂x. Let w = ∂loss/∂logit for each sample, and v = ∂penalty/∂g. Sending v forward
through the layers, with gates frozen and no biases, gives a tangent t beside each a. Then

    ∂/∂W = δ ⊗ (w a + t)        ∂/∂b = Σ w δ

so each layer needs one weight gradient, where autograd computes one for each batch and two for the penalty.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from relfast.ops import graph
from relfast.ops.graph import Node, aten
from relfast.reference import widen


class _Convolution:
    def __init__(self, node: Node) -> None:
        self.input, self.weight = node._saved_input.detach(), node._saved_weight.detach()
        _, self.weight_edge, self.bias_edge = node.next_functions
        self.convolution = graph.Convolution(node)

    def apply(self, t: Tensor) -> Tensor:
        return self.convolution.apply(t, self.weight)

    def input_gradient(self, a: Tensor, delta: Tensor) -> Tensor:
        return self.convolution.input_gradient(a, self.weight, delta)

    def weight_gradient(self, u: Tensor, delta: Tensor) -> Tensor:
        return self.convolution.weight_gradient(u, self.weight, delta)


class _Linear:
    def __init__(self, node: Node) -> None:
        *bias, _, self.weight_edge = node.next_functions
        self.bias_edge = bias[0] if bias else (None, 0)
        self.input = (node._saved_mat1 if bias else node._saved_self).detach()
        self.weight = node._saved_mat2.detach()

    def apply(self, t: Tensor) -> Tensor:
        return t @ self.weight

    def input_gradient(self, a: Tensor, delta: Tensor) -> Tensor:
        return delta @ self.weight.T

    def weight_gradient(self, u: Tensor, delta: Tensor) -> Tensor:
        return (delta.T @ u).T


# Each known operation, with the position of the one argument that may depend on the images.
_LAYERS: dict[str, tuple[int, type[_Convolution | _Linear]]] = {
    "ConvolutionBackward0": (0, _Convolution),
    "AddmmBackward0": (1, _Linear),
    "MmBackward0": (0, _Linear),
}
_TINY = 1e-18  # Stands in for a weight of zero, and leaves room below it in float32.
_GATES = ("ReluBackward0", "LeakyReluBackward1")
_RESHAPES = ("ViewBackward0", "UnsafeViewBackward0", "CloneBackward0", "ToCopyBackward0")


def _reshaped(node: Node, t: Tensor) -> Tensor:
    result = node._input_metadata[0]
    return t.reshape(len(t), *result.shape[1:]).to(result.dtype)


def _pooled(node: Node, t: Tensor) -> Tensor:
    names = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")
    return aten.avg_pool2d(t, *(getattr(node, f"_saved_{name}") for name in names))


# The operations that have no weights, applied to tangents.
_TANGENTS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_RESHAPES, _reshaped),
    "PermuteBackward0": lambda node, t: t.permute(node._saved_dims),
    "AvgPool2DBackward0": _pooled,
    "AddBackward0": lambda node, t, other: t.add(other, alpha=node._saved_alpha),
}


def _is_supported(node: Node, dependent: list[int], samples: int) -> bool:
    """Whether this operation is piecewise linear, and keeps the samples apart."""
    kind, shape = graph.kind(node), node._input_metadata[0].shape
    if not shape or shape[0] != samples:
        return False
    if kind == "AddmmBackward0" and not node._saved_alpha == node._saved_beta == 1:
        return False
    if kind in _LAYERS:
        # A frozen weight leaves its layer's input unsaved.
        position = _LAYERS[kind][0]
        return dependent == [position] and node.next_functions[position + 1][0] is not None
    if kind == "PermuteBackward0":
        return node._saved_dims[0] == 0
    if kind == "AddBackward0":
        return dependent == [0, 1]
    if kind == "GatherBackward0":
        return node._saved_dim == 1
    return kind in _GATES or kind in _TANGENTS


def _sources(logits: Tensor, images: Tensor) -> dict[Node, list[Node]] | None:
    """The operations from the images to the logits, in order, each with those that feed it.

    None if the closed form does not hold for them.
    """
    start = get_gradient_edge(images).node
    sources: dict[Node, list[Node]] = {start: []}
    for node in graph.nodes(logits):
        if feeding := {i: source for i, (source, _) in enumerate(node.next_functions) if source in sources}:
            if not _is_supported(node, list(feeding), len(images)):
                return None
            sources[node] = list(feeding.values())
    del sources[start]
    kinds = [graph.kind(node) for node in sources]
    starts_with_one_layer = sum(start in fed for fed in sources.values()) == 1 and kinds[0] in _LAYERS
    # A choice among logits comes after the last layer, where no tangent is needed.
    choice = kinds.index("GatherBackward0") if "GatherBackward0" in kinds else len(kinds)
    fits = starts_with_one_layer and not _LAYERS.keys() & kinds[choice:] and logits.numel() == len(images)
    return sources if fits else None


def has_closed_form(logits: Tensor, images: Tensor) -> bool:
    """Whether the critic that gave these logits is made of known layers, with one logit a sample."""
    return _sources(logits, images) is not None


class ClosedForm:
    """A critic's backward pass, kept so that a penalty on its input gradient can be added to its loss.

    `w` is ∂loss/∂logit for the leading samples. The others count only in the penalty. `input_gradient` is
    ∂C/∂x for the `wanted` samples, which include the `penalised` ones.
    """

    def __init__(self, logits: Tensor, images: Tensor, w: Tensor, penalised: slice, wanted: slice) -> None:
        sources = _sources(logits, images)
        if sources is None:
            raise ValueError("this critic has no closed form")
        self._sources, self._w, self._penalised = sources, w, penalised
        self._readers = Counter(source for fed in sources.values() for source in fed)
        self._layers = {
            node: _LAYERS[graph.kind(node)][1](node) for node in sources if graph.kind(node) in _LAYERS
        }
        self._signs = {node: node._saved_result.detach() for node in sources if graph.kind(node) in _GATES}
        self._overlaps = wanted.start < len(w)
        # Seeding with w saves multiplying every activation by it. Where a sample's own input gradient is
        # wanted too, that and v are divided by w instead, for which float16 lacks the range.
        self._seeded = not self._overlaps or images.dtype != torch.float16
        if self._overlaps:
            w = torch.where(w.abs() < _TINY, _TINY, w)
        seed = F.pad(w, (0, len(images) - len(w)), value=1) if self._seeded else torch.ones_like(logits)
        self._seed = seed.view(-1, *[1] * (images.ndim - 1))
        edges = [GradientEdge(node, 0) for node in self._layers]
        self._deltas = dict(
            zip(self._layers, torch.autograd.grad(logits, edges, seed.view_as(logits)), strict=True)
        )
        # The step back to three channels is a slow one, so it is taken for no more samples than need it.
        node, first = next(iter(self._layers.items()))
        self.input_gradient = first.input_gradient(first.input[wanted], self._deltas[node][wanted])
        if self._overlaps:
            self.input_gradient = self.input_gradient / self._seed[wanted]

    @torch.no_grad()
    def gradients(self, parameters: Sequence[Tensor], v: Tensor | None) -> tuple[Tensor, ...]:
        """The parameters' gradients. This uses up the pass: the images and activations are overwritten."""
        edges, gradients = [], []
        first = next(iter(self._sources.values()))[0]
        if v is not None and self._overlaps:
            v = (v / self._seed[self._penalised]).to(next(iter(self._layers.values())).input.dtype)
        tangents, unread = {first: v}, self._readers.copy()
        for node, sources in self._sources.items():
            unread.subtract(sources)
            inputs = [tangents[source] if unread[source] else tangents.pop(source) for source in sources]
            if node in self._layers:
                layer, delta = self._layers.pop(node), self._deltas.pop(node)
                a = layer.input.clone() if self._is_shared(sources[0]) else layer.input
                edges.append(GradientEdge(*layer.weight_edge))
                gradients.append(layer.weight_gradient(self._combine(a, inputs[0]), delta))
                if layer.bias_edge[0] is not None:
                    edges.append(GradientEdge(*layer.bias_edge))
                    gradients.append(self._bias_gradient(delta[: len(self._w)]))
                if not self._layers:
                    break
            if inputs[0] is None:
                tangents[node] = None
            elif graph.kind(node) in _LAYERS:
                tangents[node] = layer.apply(inputs[0])
            elif node in self._signs:
                slope, signs = getattr(node, "_saved_negative_slope", 0.0), self._signs.pop(node)
                tangents[node] = aten.leaky_relu_backward(inputs[0], signs[self._penalised], slope, False)
            else:
                tangents[node] = _TANGENTS[graph.kind(node)](node, *inputs)
        return torch.autograd.grad(edges, parameters, gradients)

    def _is_shared(self, node: Node) -> bool:
        """Whether something else may still read the memory that this operation's result lies in."""
        is_view = graph.kind(node) in (*_RESHAPES, "PermuteBackward0")
        return self._readers[node] > 1 or (is_view and self._is_shared(self._sources[node][0]))

    def _combine(self, a: Tensor, t: Tensor | None) -> Tensor:
        """w a + t in place of a, where each is zero outside its own samples."""
        if not self._seeded:
            # w is not cast to half precision: a relativistic loss's w sum to zero only until rounded.
            a[: len(self._w)].mul_(self._w.view(-1, *[1] * (a.ndim - 1)))
        if t is not None and self._penalised.start >= len(self._w):
            a[self._penalised].copy_(t)
        elif t is not None:
            a[self._penalised].add_(t)
        return a

    def _bias_gradient(self, delta: Tensor) -> Tensor:
        positions = list(range(2, delta.ndim))
        if self._seeded:
            return delta.sum([0, *positions])  # Half precision is summed in float32.
        return self._w @ widen(delta.sum(positions) if positions else delta)
