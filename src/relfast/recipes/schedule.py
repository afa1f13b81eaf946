"""What changes over a run. It follows from the step's number and the recipe, so continuing is exact."""

import dataclasses
from collections.abc import Collection

import numpy as np

from relfast.losses.names import PENALTIES
from relfast.recipes.config import Config, Recipe

_LONGEST_HALF_LIFE = 500_000  # Images, as in StyleGAN2-ADA.
_LONGEST_WARM_UP = 0.1  # Of the run.


def schedule(recipe: Recipe, start: int, count: int) -> np.ndarray:
    """For each step: the two learning rates, what multiplies the penalty, and how far the average moves."""
    steps = np.arange(start, start + count)
    annealed = (1 - np.cos(np.pi * np.minimum(steps / max(recipe.anneal, 1), 1))) / 2
    rate = np.minimum((steps + 1) / max(recipe.warm_up, 1), 1) * (1 - recipe.lr_decay) ** steps
    rate *= 1 - (1 - recipe.lr_final) * annealed
    penalty = recipe.penalty_weight * (1 - (1 - recipe.penalty_final) * annealed)
    half_life = np.clip(recipe.average * steps, 1e-3, _LONGEST_HALF_LIFE / recipe.batch_size)
    columns = [
        recipe.lr_critic * rate,
        recipe.lr_generator * rate,
        penalty * (PENALTIES[recipe.penalty].factor if recipe.penalty else 0),
        1 - 0.5 ** (1 / half_life),
    ]
    return np.stack(columns, 1).astype(np.float32)


def fitted(config: Config, steps: float, chosen: Collection[str]) -> Config:
    """With the schedule for a run of this many steps. The settings named in `chosen` stay as they are."""
    steps = max(1, round(min(steps, config.steps or steps)))
    values = {
        "anneal": steps if config.anneal else 0,
        "warm_up": min(config.warm_up, int(_LONGEST_WARM_UP * steps)),
    }
    return dataclasses.replace(config, **{name: x for name, x in values.items() if name not in chosen})  # type: ignore[arg-type]
