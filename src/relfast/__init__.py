"""Relativistic GANs, fast: fused losses and gradient penalties, and a trainer built on them."""

from os import PathLike
from typing import TYPE_CHECKING

from relfast import reference
from relfast.losses.critic_update import CriticLoss
from relfast.losses.names import CustomLoss
from relfast.ops.losses import discriminator_loss, generator_loss
from relfast.ops.norm_penalty import gradient_norm_penalty
from relfast.ops.penalty import critic_loss, gradient_penalty
from relfast.ops.ranks import mean_over_ranks

if TYPE_CHECKING:
    from relfast.models.sampler import Sampler

__all__ = [
    "CriticLoss",
    "CustomLoss",
    "critic_loss",
    "discriminator_loss",
    "generator_loss",
    "gradient_norm_penalty",
    "gradient_penalty",
    "load_generator",
    "mean_over_ranks",
    "reference",
]


def load_generator(path: str | PathLike[str], device: str = "cpu") -> "Sampler":
    """The generator of a run folder, or of one of its `.safetensors` files."""
    # Imported here, so that a trainer that wants only the ops loads nothing else.
    from relfast.runs.generator_file import load

    return load(path, device)
