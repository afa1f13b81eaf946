"""A network whose features stand for an image."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from relfast.data.images import as_colour

_BATCH = {"cpu": 8, "cuda": 128}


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

    @torch.no_grad()
    def __call__(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        for batch in batches:
            for images in as_colour(batch.to(self.device)).split(_BATCH[self.device.type]):
                # torch's default on a GPU is TF32, whose effect on a score has not been measured.
                with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
                    features = self._features(images)
                yield features
