"""Scores photos under DINOv2, which no critic of relfast's uses or resembles."""

import torch
from torch import Tensor

from relfast.data.images import Images
from relfast.scores import fidelity, frechet
from relfast.scores.timm_features import TimmFeatures
from relfast.system import hardware

_MODEL, _CPU = "vit_small_patch14_dinov2.lvd142m", torch.device("cpu")
_SIDE = 126  # Nine of its patches. The metric's own 224 px would take three times as long for 128 px images.


class Judge:
    name, samples = f"fd:{_MODEL} at {_SIDE} px", 1000

    def __init__(self, images: Images) -> None:
        self._network = TimmFeatures(_MODEL, _CPU)
        self._network.size = (_SIDE, _SIDE)
        self._network.load(None)
        self._reals = self._features(torch.cat(list(images.batches(min(self.samples, images.count)))))

    def _features(self, images: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=hardware.has_bfloat16(_CPU)):
            return torch.cat(list(self._network([images]))).float()

    def scores(self, images: Tensor) -> dict[str, float]:
        """Variety is the median distance to the nearest other image, over the same among the reals."""
        sides = self._reals, self._features(images)
        reals, fakes = (torch.cdist(x, x).kthvalue(2).values.median().item() for x in sides)
        return {
            "distance": frechet.distance(*(frechet.fit([x], self._network.width, _CPU) for x in sides)),
            "recall": fidelity.scores(["recall"], self._network, *sides)["recall"]["score"],
            "variety": fakes / reals,
        }
