"""Carries a network's weights into the same kind of network for larger images."""

import dataclasses

import torch
from torch import Tensor

from relfast import models
from relfast.recipes.config import Config
from relfast.system.size import LARGEST, Size

_QUIET = 0.1  # What multiplies the new weights beside the old ones, so that they disturb little at first.


def sizes(old: Config) -> list[Size]:
    """The sizes that this run's networks can go on at. Each doubling adds layers and keeps the rest."""
    # The standard CNN has as many layers at any size, so they would all have another job.
    if old.arch == "standard" or "on" in (old.own_generator, old.own_critic):
        return [old.size]
    doublings = (LARGEST // max(old.size)).bit_length()
    return [Size(old.size.width << doubling, old.size.height << doubling) for doubling in range(doublings)]


def _parameters(config: Config) -> dict[str, list[str]]:
    """Each network's, starting with the layers that are furthest from the pixels."""
    config = dataclasses.replace(config, classes=int(config.pack == 1))  # Only one of two runs may have any.
    with torch.device("meta"):
        generator, critic = models.build_generator(config), models.build_critic(config)
    order = 1 if config.backbone != "none" else -1
    return {
        "generator": [name for name, _ in generator.named_parameters()],
        "critic": [name for name, _ in critic.named_parameters()][::order],
    }


def old_names(old: Config, new: Config) -> dict[str, str]:
    """For each weight of the grown networks that has the job of an old one, that one's name."""
    names: dict[str, str] = {}
    for (role, ours), theirs in zip(_parameters(new).items(), _parameters(old).values(), strict=True):
        # A modulated generator and a backbone's heads only gain layers. The others lose their outermost.
        if (old.arch != "modulated") if role == "generator" else (old.backbone == "none"):
            theirs = [name for name in theirs if name.split(".")[0] != theirs[-1].split(".")[0]]
        names |= {f"{role}.weights.{a}": f"{role}.weights.{b}" for a, b in zip(ours, theirs, strict=False)}
    return names


def widened(theirs: Tensor, fresh: Tensor) -> Tensor:
    """`fresh`, with the old weights in its first channels."""
    weight = fresh.cpu() * (_QUIET if fresh.ndim > 1 else 1)
    shared = tuple(slice(min(lengths)) for lengths in zip(theirs.shape, fresh.shape, strict=True))
    weight[shared] = theirs[shared]
    return weight
