"""What changes over a run. It follows from the step's number and never from `--steps`, so an extended run is
the run that was planned longer."""

import numpy as np

from relfast.losses.names import PENALTIES
from relfast.recipes.config import Recipe

_LONGEST_HALF_LIFE = 500_000  # Images, as in StyleGAN2-ADA.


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
