"""Relativistic GANs, fast: fused losses and gradient penalties, and a trainer built on them."""

from relfast.system import clock  # noqa: F401 - It notes the time, before torch takes its seconds to load.

# isort: split
import importlib
from typing import TYPE_CHECKING, Any

from relfast import reference
from relfast.losses.critic_update import CriticLoss
from relfast.losses.names import CustomLoss
from relfast.ops.losses import discriminator_loss, generator_loss
from relfast.ops.norm_penalty import gradient_norm_penalty
from relfast.ops.penalty import critic_loss, gradient_penalty
from relfast.ops.ranks import mean_over_ranks

if TYPE_CHECKING:
    from relfast.api.scoring import score
    from relfast.api.training import fit
    from relfast.runs.generator_file import load_generator
    from relfast.runs.run import Run

__all__ = [
    "CriticLoss",
    "CustomLoss",
    "Run",
    "critic_loss",
    "discriminator_loss",
    "fit",
    "generator_loss",
    "gradient_norm_penalty",
    "gradient_penalty",
    "load_generator",
    "mean_over_ranks",
    "reference",
    "score",
]

# These are imported when they are first used, so that a trainer that wants only the ops loads nothing else.
_ON_DEMAND = {
    "fit": "api.training",
    "score": "api.scoring",
    "load_generator": "runs.generator_file",
    "Run": "runs.run",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'relfast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"relfast.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
