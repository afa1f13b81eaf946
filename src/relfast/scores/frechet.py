"""The Fréchet distance between Gaussians fitted to a network's features."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from relfast.scores.timm_features import TimmFeatures


class Gaussian(NamedTuple):
    mean: Tensor
    covariance: Tensor


def fit(batches: Iterable[Tensor]) -> Gaussian:
    """Sums are kept in float64, and the features are not kept at all."""
    count, total, products = 0, torch.tensor(0.0), torch.tensor(0.0)
    for batch in batches:
        features = batch.double()
        count, total, products = count + len(batch), total + features.sum(0), products + features.T @ features
    mean = total / count
    return Gaussian(mean, (products - count * mean.outer(mean)) / (count - 1))


def _factor(covariance: Tensor) -> Tensor:
    """F with F Fᵀ = covariance, for a singular covariance too."""
    values, vectors = torch.linalg.eigh(covariance)
    kept = values > values[-1] * len(values) * torch.finfo(values.dtype).eps
    return vectors[:, kept] * values[kept].sqrt()


def distance(a: Gaussian, b: Gaussian) -> float:
    # tr √(AB) from a symmetric matrix with AB's eigenvalues, so nothing can come out imaginary.
    factor = _factor(a.covariance)
    cross = torch.linalg.eigvalsh(factor.T @ b.covariance @ factor).clamp(min=0).sqrt().sum()
    value = (a.mean - b.mean).square().sum() + a.covariance.trace() + b.covariance.trace() - 2 * cross
    return value.clamp(min=0).item()


class FrechetDistance:
    def __init__(self, model: str, device: torch.device) -> None:
        self._features = TimmFeatures(model, device)

    def set_reals(self, batches: Iterable[Tensor]) -> None:
        self._reals = fit(self._features(batches))

    def score(self, batches: Iterable[Tensor]) -> float:
        return distance(self._reals, fit(self._features(batches)))
