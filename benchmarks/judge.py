"""Scores photos under DINOv2, which no critic of relfast's uses or resembles."""

import torch
from torch import Tensor

from relfast.data.images import Images
from relfast.scores import fidelity, frechet
from relfast.scores.timm_features import TimmFeatures
from relfast.system import hardware

_MODEL = "vit_small_patch14_dinov2.lvd142m"
_SMALL_SIDE = (
    126  # Nine of its patches. For images of 128 px, the metric's own 224 px is three times the work.
)


class Judge:
    name = f"fd:{_MODEL}"

    def __init__(self, images: Images, device: torch.device, samples: int) -> None:
        self._network, self._device = TimmFeatures(_MODEL, device), device
        if max(images.size) <= 128:
            self._network.size = (_SMALL_SIDE, _SMALL_SIDE)
        self._network.load(None)
        self._reals = self._features(torch.cat(list(images.batches(min(samples, images.count)))))

    def _features(self, images: Tensor) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, hardware.has_bfloat16(self._device)):
            return torch.cat(list(self._network([images]))).float()

    def scores(self, images: Tensor) -> dict[str, float]:
        """Variety is the median distance to the nearest other image, over the same among the reals."""
        sides = self._reals, self._features(images)
        reals, fakes = (torch.cdist(x, x).kthvalue(2).values.median().item() for x in sides)
        return {
            "distance": frechet.distance(
                *(frechet.fit([x], self._network.width, self._device) for x in sides)
            ),
            "recall": fidelity.scores(["recall"], self._network, *sides)["recall"]["score"],
            "variety": fakes / reals,
        }
