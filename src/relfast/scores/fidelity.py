"""KID, the Inception Score, precision and recall: torch-fidelity's own functions, on a network's features."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from relfast.scores.inception import Inception
from relfast.scores.network import Network

NAMES = ("kid", "is", "precision", "recall")
FEWEST_IMAGES = 10  # The Inception Score is the mean of ten parts.
_KID_SUBSET, _DISTANCE_BATCH = 1000, 2048


def scores(
    names: Collection[str], network: Network, reals: Tensor | None, fakes: Tensor
) -> dict[str, dict[str, Any]]:
    """Only the Inception Score does without the reals."""
    from torch_fidelity import metric_isc, metric_kid, metric_prc

    found: dict[str, dict[str, Any]] = {}
    if "is" in names:
        assert isinstance(network, Inception)
        mean, deviation = metric_isc.isc_features_to_metric(network.logits(fakes)).values()
        found["is"] = {"score": mean, "deviation": deviation, "reals": 0}
    if reals is not None and "kid" in names:
        subset = min(_KID_SUBSET, len(reals), len(fakes))
        mean, deviation = metric_kid.kid_features_to_metric(
            fakes, reals, kid_subset_size=subset, verbose=False
        ).values()
        found["kid"] = {"score": mean, "deviation": deviation, "subset": subset}
    if reals is not None and {"precision", "recall"} & set(names):
        # In parts, or the distances between 50,000 images would take 10 GB.
        result = metric_prc.prc_features_to_metric(
            fakes.to(network.device),
            reals.to(network.device),
            save_cpu_ram=True,
            prc_batch_size=_DISTANCE_BATCH,
            verbose=False,
        )
        found |= {name: {"score": result[name]} for name in ("precision", "recall")}
    return found
