"""A network whose features stand for an image."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from relfast.data.images import as_colour
from relfast.system import hardware

_MOST_IMAGES = {"cpu": 8, "cuda": 128}
# For each image: about what Inception's widest layers hold, and the float32 copies made before resizing.
_ACTIVATION_BYTES, _BYTES_A_PIXEL = 16_000_000, 40


class Network(ABC):
    flops: float  # For one image.
    width: int
    device: torch.device

    @abstractmethod
    def load(self, weights: Path | None) -> str:
        """Returns the weights' SHA-256."""

    @abstractmethod
    def _features(self, images: Tensor) -> Tensor:
        """From uint8, N×3×H×W."""

    def _regrouped(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """The same images in batches that suit the device, whatever batches they came in."""
        waiting: list[Tensor] = []
        for batch in batches:
            bytes_each = _ACTIVATION_BYTES + _BYTES_A_PIXEL * batch.shape[2:].numel()
            size = hardware.scoring_batch(self.device, bytes_each, _MOST_IMAGES[self.device.type])
            waiting.append(batch)
            if sum(map(len, waiting)) >= size:
                groups = list(torch.cat(waiting).split(size))
                waiting = [groups.pop()] if len(groups[-1]) < size else []
                yield from groups
        if waiting:
            yield torch.cat(waiting)

    @torch.no_grad()
    def __call__(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        for images in self._regrouped(batches):
            # torch's default on a GPU is TF32, whose effect on a score has not been measured.
            with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
                features = self._features(as_colour(images.to(self.device)))
            yield features
