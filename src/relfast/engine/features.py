"""A frozen stage before the critic, such as a pretrained network."""

import torch
from torch import Tensor

from relfast.engine.network import Network


class Features:
    """The penalty is taken at the features, so it never enters this stage.

    A judge needs one tensor for it to be taken at. So where one judge has several feature maps, they are
    `packed`: they travel as one, side by side.
    """

    def __init__(self, network: Network, dtype: torch.dtype, device: torch.device, packed: bool) -> None:
        network.place(device)
        network.module.to(network.input_dtype(dtype)).eval()
        for parameter in network.module.parameters():
            parameter.requires_grad_(False)
        self.network, self._dtype, self._packed = network, dtype, packed
        self._shapes: list[torch.Size] | None = None

    def __call__(self, images: Tensor) -> list[Tensor]:
        """A view for each judge."""
        maps = self.network(self._dtype, images)
        if isinstance(maps, Tensor):
            return [maps]
        if not self._packed:
            return list(maps)
        maps = [each.movedim(1, -1) for each in maps]
        self._shapes = [each.shape[1:] for each in maps]
        return [torch.cat([each.flatten(1) for each in maps], 1)]

    def unpacked(self, x: Tensor) -> Tensor | list[Tensor]:
        """As the stage gave them."""
        if self._shapes is None:
            return x
        parts = x.split([shape.numel() for shape in self._shapes], 1)
        return [
            part.unflatten(1, shape).movedim(-1, 1) for part, shape in zip(parts, self._shapes, strict=True)
        ]
