"""Views of channels-last tensors."""

from torch import Tensor


def flatten_channels_last(x: Tensor) -> Tensor:
    """An N×C×H×W tensor as N×(H·W·C): for a channels-last one, a view."""
    return x.permute(0, 2, 3, 1).flatten(1)
