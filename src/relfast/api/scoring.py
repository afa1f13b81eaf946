"""`relfast.score`."""

import os
from typing import Any

import torch
from torch import nn

from relfast.api import calling
from relfast.models.architecture import Architecture
from relfast.models.sampler import Sampler
from relfast.recipes import trial
from relfast.runs import evaluation
from relfast.scores.comparison import Comparison, normal_name
from relfast.scores.metric import Generated
from relfast.system import hardware, modules, seeding
from relfast.system.size import Size


def _side(side: Any, noise: int, device: torch.device) -> Any:
    """Any generator as a `Sampler` on this device. The caller's stays where it is."""
    if isinstance(side, Sampler):
        return side if side.device == device else modules.frozen_copy(side).to(device)
    if not isinstance(side, nn.Module):
        return side
    channels, height, width = trial.drawn_shape(side, noise, False, device)
    architecture = Architecture(
        size=Size(width, height), channels=channels, noise=noise, own_generator="on", own_critic="on"
    )
    sampler = Sampler(architecture, network=side).to(device)
    if sampler.needs_statistics:
        sampler.adopt({})
    return sampler


def score(
    real: Any,
    fake: Any,
    metric: str = "fid",
    *,
    samples: int | None = None,
    size: int | tuple[int, int] | str | None = None,
    seed: int = Generated._field_defaults["seed"],
    noise: int = Architecture.noise,
    metric_weights: str | os.PathLike[str] | None = None,
    device: str | torch.device = "auto",
) -> float:
    """One score of a set of generated images against a real one, as `relfast evaluate` takes it.

    Args:
        real, fake: Each is a tensor or array, a Dataset, a generator, or a path to images, statistics
            or a run.
        metric: "fid", "kid", "is", "precision", "recall" or "swd". "fd:NAME", "kid:NAME", "precision:NAME"
            and "recall:NAME" use the timm network of that name.
        samples: How many generated images to use. By default it is 50,000 of a generator's, or all of a set.
        size: The size to compare two sets at. By default it is the fakes'.
        noise: The length of the input of a generator that is a plain module.
    """
    with calling.as_a_guest():
        chosen = hardware.choose_device(str(device), or_cpu=True)
        wanted = None if size is None else Size.parse(size)
        evaluation.check_protocol(samples, wanted)
        with hardware.prepared(chosen), seeding.preserved(chosen):
            weights = None if metric_weights is None else os.fspath(metric_weights)
            comparison = Comparison([normal_name(metric)], chosen, weights)
            sides = [_side(modules.unwrapped(side), noise, chosen) for side in (real, fake)]
            sets = evaluation.sets(*sides, size=wanted, seed=seed, samples=samples, device=chosen)
            (result,) = comparison.results(*sets, samples)
    return float(result["score"])
