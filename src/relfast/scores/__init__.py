"""Distances between real and generated images."""

import sys
from collections.abc import Iterable

import torch

from relfast.scores import inception
from relfast.scores.frechet import FrechetDistance
from relfast.scores.metric import Metric
from relfast.scores.swd import SlicedWasserstein
from relfast.scores.timm_features import TimmFeatures
from relfast.system.downloads import offline
from relfast.system.errors import UserError, unknown

FULL_SAMPLES = 50_000  # The literature's protocol: this many, against the whole training set.


def normal_name(name: str, choices: tuple[str, ...] = ("auto", "fid", "swd", "none")) -> str:
    if name.lower() in choices:
        return name.lower()
    if name.startswith("fd:") and name[3:]:
        return name
    raise unknown("metric", name, (*choices, "fd:<timm model>"))


def flattery(backbone: str, metrics: Iterable[str]) -> str | None:
    """A warning, where the critic and a score both know ImageNet (Kynkäänniemi et al., 2023)."""
    if backbone == "none" or all(name in ("swd", "none") or "dinov2" in name for name in metrics):
        return None
    return "The critic has an ImageNet network, which flatters FID and any other score by such a network."


def create(name: str, device: torch.device, weights: str | None = None, load: bool = True) -> Metric | None:
    """The metric of this name. "auto" is FID if its weights can be had, and otherwise says that it is swd."""
    if name == "auto":
        try:
            # Only a download could tell, and one is not wanted without `load`.
            return create("fid", device, weights, load or offline())
        except UserError as error:
            if weights:
                raise
            print(f"Scoring with swd and not FID: {error}.", file=sys.stderr)
            name = "swd"
    if name in ("none", "swd"):
        if weights:
            raise UserError(f"--metric {name} takes no --metric-weights")
        return SlicedWasserstein(device) if name == "swd" else None
    network = inception.Inception(device) if name == "fid" else TimmFeatures(name.removeprefix("fd:"), device)
    metric = FrechetDistance(name, network)
    if load:
        metric.load(weights)
    return metric
