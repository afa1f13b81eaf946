"""Loss and penalty gradients of a piecewise-linear critic, from one pass over all its batches.

Write layer l as z = W a + b. One backward pass, with seed 1 on every logit, gives δ = ∂C/∂z for each
layer and g = ∂C/∂x. Let w = ∂loss/∂logit for each sample, and v = ∂penalty/∂g. Sending v forward
through the layers, with gates frozen and no biases, gives a tangent t beside each a. Then

    ∂/∂W = δ ⊗ (w a + t)        ∂/∂b = Σ w δ

so each layer needs one weight gradient, where autograd computes one for each batch and two for the penalty.
"""

from collections.abc import Sequence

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
_GATES = ("ReluBackward0", "LeakyReluBackward1")
_RESHAPES = ("ViewBackward0", "UnsafeViewBackward0", "CloneBackward0", "ToCopyBackward0")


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
    return kind in _GATES or kind in _RESHAPES


def _path(logits: Tensor, images: Tensor) -> list[Node] | None:
    """The operations from the images to the logits, or None if the closed form does not hold for them."""
    path = [get_gradient_edge(images).node]
    for node in graph.nodes(logits):
        if dependent := [i for i, (source, _) in enumerate(node.next_functions) if source in path]:
            if not _is_supported(node, dependent, len(images)):
                return None
            path.append(node)
    starts_with_a_layer = len(path) > 1 and graph.kind(path[1]) in _LAYERS
    return path[1:] if starts_with_a_layer and logits.numel() == len(images) else None


def has_closed_form(logits: Tensor, images: Tensor) -> bool:
    """Whether the critic that gave these logits is a chain of known layers, with one logit a sample."""
    return _path(logits, images) is not None


class ClosedForm:
    """A critic's backward pass, kept so that a penalty on `input_gradient` can be added to its loss.

    `w` is ∂loss/∂logit for the leading samples. The others count only in the penalty.
    """

    def __init__(self, logits: Tensor, images: Tensor, w: Tensor, penalised: slice) -> None:
        path = _path(logits, images)
        if path is None:
            raise ValueError("this critic has no closed form")
        self._path, self._w, self._penalised = path, w, penalised
        self._layers = {
            node: _LAYERS[graph.kind(node)][1](node) for node in path if graph.kind(node) in _LAYERS
        }
        self._signs = {node: node._saved_result.detach() for node in path if graph.kind(node) in _GATES}
        # Where no sample serves both loss and penalty, w can be the seed, which saves multiplying by it.
        self._seeded = penalised.start >= len(w)
        seed = F.pad(w, (0, len(images) - len(w)), value=1) if self._seeded else torch.ones_like(logits)
        edges = [GradientEdge(node, 0) for node in self._layers]
        self._deltas = dict(
            zip(self._layers, torch.autograd.grad(logits, edges, seed.view_as(logits)), strict=True)
        )
        # The step back to three channels is a slow one, and only the penalised samples need it.
        first = self._layers[path[0]]
        self.input_gradient = first.input_gradient(first.input[penalised], self._deltas[path[0]][penalised])

    @torch.no_grad()
    def gradients(self, parameters: Sequence[Tensor], v: Tensor) -> tuple[Tensor, ...]:
        """The parameters' gradients. This uses up the pass: the images and activations are overwritten."""
        edges, gradients = [], []
        t = v
        for node in self._path:
            if node in self._signs:
                slope = getattr(node, "_saved_negative_slope", 0.0)
                t = aten.leaky_relu_backward(t, self._signs.pop(node)[self._penalised], slope, False)
            elif node in self._layers:
                layer, delta = self._layers.pop(node), self._deltas.pop(node)
                edges.append(GradientEdge(*layer.weight_edge))
                gradients.append(layer.weight_gradient(self._combine(layer.input, t), delta))
                if layer.bias_edge[0] is not None:
                    edges.append(GradientEdge(*layer.bias_edge))
                    gradients.append(self._bias_gradient(delta[: len(self._w)]))
                if not self._layers:
                    break
                t = layer.apply(t)
            elif graph.kind(node) == "PermuteBackward0":
                t = t.permute(node._saved_dims)
            else:
                result = node._input_metadata[0]
                t = t.reshape(len(t), *result.shape[1:]).to(result.dtype)
        return torch.autograd.grad(edges, parameters, gradients)

    def _combine(self, a: Tensor, t: Tensor) -> Tensor:
        """w a + t in place of a, where each is zero outside its own samples."""
        if self._seeded:
            a[self._penalised].copy_(t)
        else:
            # w is not cast to half precision: a relativistic loss's w sum to zero only until rounded.
            a.mul_(self._w.view(-1, *[1] * (a.ndim - 1)))[self._penalised].add_(t)
        return a

    def _bias_gradient(self, delta: Tensor) -> Tensor:
        positions = list(range(2, delta.ndim))
        if self._seeded:
            return delta.sum([0, *positions])  # Half precision is summed in float32.
        return self._w @ widen(delta.sum(positions) if positions else delta)
