"""The Fréchet distance between Gaussians fitted to a network's features."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from relfast.data.images import Images
from relfast.scores import statistics
from relfast.scores.metric import ImageSet, Metric
from relfast.scores.network import Network
from relfast.scores.statistics import Gaussian
from relfast.system.progress import counted
from relfast.system.world import ALONE, World

_FEWEST_SHOWN = 4096  # Fewer images than this get no progress bar.


def fit(batches: Iterable[Tensor], width: int, device: torch.device, world: World = ALONE) -> Gaussian:
    """Sums are kept in float64, and the features are not kept at all."""
    # With a 1 after each feature vector, one product holds the count, the sums and the sums of products.
    moments = torch.zeros(width + 1, width + 1, dtype=torch.float64, device=device)
    for batch in batches:
        extended = torch.nn.functional.pad(batch.to(moments), (0, 1), value=1)
        moments.addmm_(extended.T, extended)
    world.sum_(moments)
    count, mean = moments[-1, -1], moments[-1, :-1] / moments[-1, -1]
    return Gaussian(mean, (moments[:-1, :-1] - count * mean.outer(mean)) / (count - 1))


def _factor(covariance: Tensor) -> Tensor:
    """F with F Fᵀ = covariance, for a singular covariance too."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed:
        return factor
    values, vectors = torch.linalg.eigh(covariance)
    kept = values > values[-1] * len(values) * torch.finfo(values.dtype).eps
    return vectors[:, kept] * values[kept].sqrt()


def distance(a: Gaussian, b: Gaussian) -> float:
    # tr √(AB) from a symmetric matrix with AB's eigenvalues, so nothing can come out imaginary.
    a = Gaussian(*(x.to(b.mean.device) for x in a))
    factor = _factor(a.covariance)
    cross = torch.linalg.eigvalsh(factor.T @ b.covariance @ factor).clamp(min=0).sqrt().sum()
    value = (a.mean - b.mean).square().sum() + a.covariance.trace() + b.covariance.trace() - 2 * cross
    return value.clamp(min=0).item()


class FrechetDistance(Metric):
    def __init__(self, name: str, network: Network) -> None:
        self.name, self.network, self.flops = name, network, network.flops
        self.final_flops = 100 * network.width**3  # Eigenvalues in float64 run far below the peak.

    def load(self, weights: str | None) -> None:
        self.weights = self.network.load(Path(weights).expanduser() if weights else None)

    def features(self, images: ImageSet, count: int, world: World = ALONE) -> Iterator[Tensor]:
        features = self.network(images.batches(count, world))
        return counted(features, count // world.size, "Scoring", len) if count >= _FEWEST_SHOWN else features

    def fit(self, features: Iterable[Tensor], world: World = ALONE) -> Gaussian:
        return fit(features, self.network.width, self.network.device, world)

    def reference(self, images: Images, count: int, world: World = ALONE) -> Gaussian:
        if images.ask:  # Their fingerprint would not show every change.
            return self.fit(self.features(images, count, world), world)
        path = statistics.cache_path(
            images.fingerprint, images.size, images.channels, count, self.name, self.weights
        )
        if cached := world.from_first(lambda: statistics.cached(path)):
            return cached
        gaussian = self.fit(self.features(images, count, world), world)
        if world.is_first:
            statistics.keep(path, gaussian)
        return gaussian

    def score(self, reference: Gaussian, fakes: ImageSet, count: int, world: World = ALONE) -> float:
        return distance(reference, self.fit(self.features(fakes, count, world), world))
