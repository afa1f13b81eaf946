"""The Fréchet distance from two sets of moments, beside the usual formula."""

import numpy as np
import pytest
import scipy.linalg
import torch

from relfast.scores import frechet


@pytest.mark.parametrize("samples", [5000, 256])
def test_frechet(race, samples):
    torch.manual_seed(0)
    mixing = torch.randn(2048, 2048) * torch.logspace(-1, -3, 2048)[:, None]
    a, b = (
        frechet.fit([(torch.randn(samples, 2048) @ mixing).relu()], 2048, torch.device("cpu"))
        for _ in range(2)
    )

    def usual():
        x, y = a.covariance.numpy(), b.covariance.numpy()
        return (a.mean - b.mean).square().sum().item() + np.trace(x + y - 2 * scipy.linalg.sqrtm(x @ y).real)

    assert frechet.distance(a, b) == pytest.approx(usual(), rel=1e-6 if samples > 2048 else 1e-3)
    race(
        "The Fréchet distance at 2,048 features",
        f"{samples:,} samples",
        {"relfast": lambda: frechet.distance(a, b), "sqrtm": usual},
    )
