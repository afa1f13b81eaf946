"""Distances between real and generated images. Lower is better."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from relfast.errors import UserError, unknown
from relfast.scores.frechet import FrechetDistance
from relfast.scores.swd import SlicedWasserstein

_PIXELS_PER_BATCH = 2**17


class Metric(Protocol):
    def set_reals(self, batches: Iterable[Tensor]) -> None:
        """Each batch is uint8, N×C×H×W."""

    def score(self, batches: Iterable[Tensor]) -> float: ...


def check_name(name: str) -> None:
    if name not in ("auto", "swd", "none") and not (name.startswith("fd:") and name[3:]):
        if name.lower() == "fid":
            raise UserError("this version has no FID. Use --metric fd:inception_v3.tv_in1k, or swd")
        raise unknown("metric", name, ("auto", "swd", "none", "fd:<timm model>"))


def create(name: str, device: torch.device) -> Metric | None:
    """The metric of this name, with its weights loaded."""
    if name == "none":
        return None
    return SlicedWasserstein(device) if name == "swd" else FrechetDistance(name.removeprefix("fd:"), device)


def real_batches(images: np.ndarray, count: int) -> Iterator[Tensor]:
    """`count` of the N×H×W×C images, the same for every run. A smaller set is gone through repeatedly."""
    indices = np.resize(np.random.default_rng(0).permutation(len(images)), count)
    batch = max(1, _PIXELS_PER_BATCH // (images.shape[1] * images.shape[2]))
    for start in range(0, count, batch):
        yield torch.from_numpy(images[indices[start : start + batch]]).permute(0, 3, 1, 2)
