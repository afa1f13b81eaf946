"""Several scores of one set against another, with each network run once over each image."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from relfast import scores
from relfast.data.images import Images
from relfast.scores import fidelity, frechet
from relfast.scores.frechet import FrechetDistance
from relfast.scores.inception import Inception
from relfast.scores.metric import Generated, Metric
from relfast.scores.statistics import Gaussian
from relfast.scores.swd import MOST_SWD_SAMPLES
from relfast.system.errors import UserError

NAMES = ("auto", "fid", *fidelity.NAMES, "swd")
_UNDER_ANY_NETWORK = ("kid", "precision", "recall")
Line = dict[str, Any]
Reals = Images | Gaussian
Fakes = Images | Generated | Gaussian


def _features(metric: FrechetDistance, images: Images | Generated, count: int) -> torch.Tensor:
    return torch.cat([batch.cpu() for batch in metric.features(images, count)])


def normal_name(name: str) -> str:
    kind, _, network = name.partition(":")
    if kind.lower() in _UNDER_ANY_NETWORK and network:
        return f"{kind.lower()}:{network}"
    return scores.normal_name(name, NAMES)


def kind_of(name: str) -> str:
    """ "kid:resnet18.a1_in1k" is a "kid"."""
    return name.partition(":")[0]


def _family(name: str) -> str:
    """The metric that has this one's network."""
    kind, _, network = name.partition(":")
    if kind not in fidelity.NAMES:
        return name
    return f"fd:{network}" if network else "fid"


def _without_inception(names: Sequence[str]) -> list[str] | None:
    """The same scores under the one timm network that is named beside them, if that is possible."""
    families = {_family(name) for name in names} - {"swd", "fid"}
    if len(families) != 1 or {"fid", "is", "auto"} & set(names) or not set(names) & set(_UNDER_ANY_NETWORK):
        return None
    network = families.pop().removeprefix("fd:")
    return [f"{name}:{network}" if name in _UNDER_ANY_NETWORK else name for name in names]


class Comparison:
    def __init__(self, names: Sequence[str], device: torch.device, weights: str | None) -> None:
        """The weights are got and checked here, before any image is read."""
        try:
            self._load(names, device, weights)
        except UserError as error:
            if not (others := _without_inception(names)):
                raise
            self._load(others, device, weights)
            print(f"Scoring {', '.join(others)}, and not with Inception: {error}.", file=sys.stderr)

    def _load(self, names: Sequence[str], device: torch.device, weights: str | None) -> None:
        families = dict.fromkeys(map(_family, names))
        weighted = [family for family in families if family != "swd"]
        if weights and len(weighted) != 1:
            raise UserError("--metric-weights goes with the metrics of one network")
        self._metrics: dict[str, Metric] = {}
        self._names = list(names)
        for family in families:
            metric = scores.create(family, device, weights if family in weighted else None)
            assert metric
            self._metrics[metric.name] = metric
            self._names = list(dict.fromkeys(metric.name if name == family else name for name in self._names))

    def results(self, reals: Reals, fakes: Fakes, samples: int | None) -> list[Line]:
        files = [x for x in (reals, fakes) if isinstance(x, Gaussian)]
        if files and set(self._names) - {"fid"} - (set() if isinstance(fakes, Gaussian) else {"is"}):
            raise UserError(f"a file of statistics gives only fid, not {', '.join(self._names)}")
        if any(len(file.mean) != Inception.width for file in files):
            raise UserError(
                f"FID's statistics have {Inception.width} features, and this file's have another number"
            )
        if isinstance(fakes, Images) and (samples or 0) > fakes.count:
            raise UserError(f"--samples is {samples:,}, and the second set has {fakes.count:,} images")
        count = samples or (fakes.count if isinstance(fakes, Images) else scores.FULL_SAMPLES)
        fewest = fidelity.FEWEST_IMAGES if set(map(kind_of, self._names)) & set(fidelity.NAMES) else 2
        if min(count, reals.count if isinstance(reals, Images) else fewest) < fewest:
            raise UserError(f"{', '.join(self._names)}: each set needs at least {fewest} images")

        sized = [
            x.sampler.architecture if isinstance(x, Generated) else x
            for x in (reals, fakes)
            if not isinstance(x, Gaussian)
        ]
        protocol = {
            "samples": None if isinstance(fakes, Gaussian) else count,
            "reals": reals.count if isinstance(reals, Images) else None,
            "size": str(sized[0].size) if sized else None,
        }
        found: dict[str, Line] = {}
        for metric in self._metrics.values():
            weights = {"weights": metric.weights} if metric.weights else {}
            for name, line in self._scores(metric, reals, fakes, count).items():
                found[name] = {"metric": name, "score": line["score"], **protocol, **weights, **line}
        return [found[name] for name in self._names]

    def _scores(self, metric: Metric, reals: Reals, fakes: Fakes, count: int) -> dict[str, Line]:
        if not isinstance(metric, FrechetDistance):
            assert isinstance(reals, Images) and not isinstance(fakes, Gaussian)  # noqa: PT018
            count = min(count, MOST_SWD_SAMPLES)
            score = metric.score(metric.reference(reals, count), fakes, count)
            return {metric.name: {"score": score, "samples": count, "reals": min(count, reals.count)}}

        found: dict[str, Line] = {}
        mine = [name for name in self._names if _family(name) == metric.name]
        others = {kind_of(name): name for name in mine if name != metric.name}
        if others and not isinstance(fakes, Gaussian):
            # Only these need the features themselves. The distance then takes its moments from the same ones.
            of_fakes, of_reals = _features(metric, fakes, count), None
            if isinstance(reals, Images) and list(others) != ["is"]:
                of_reals = _features(metric, reals, reals.count)
                reals = metric.fit(of_reals.split(1024))
            by_kind = fidelity.scores(others, metric.network, of_reals, of_fakes)
            found = {name: by_kind[kind] for kind, name in others.items()}
            fakes = metric.fit(of_fakes.split(1024))
        if metric.name in self._names:
            reference = metric.reference(reals, reals.count) if isinstance(reals, Images) else reals
            fitted = fakes if isinstance(fakes, Gaussian) else metric.fit(metric.features(fakes, count))
            found[metric.name] = {"score": frechet.distance(reference, fitted)}
        return found
