"""Makes the engine's parts from a recipe."""

from functools import partial

import torch
from torch import nn

from relfast import models
from relfast.data.images import Images
from relfast.engine import algorithm, half
from relfast.engine.network import Network
from relfast.engine.objective import Objective
from relfast.engine.optimiser import Optimiser
from relfast.engine.step import Step
from relfast.models.heads import Heads
from relfast.recipes.batches import ImageBatches
from relfast.recipes.config import Recipe
from relfast.recipes.own import NOTHING, Own
from relfast.recipes.schedule import schedule
from relfast.recipes.trial import Networks
from relfast.system.world import ALONE, World


def _built_in(module: nn.Module, recipe: Recipe, norm: str) -> Network:
    spectral = models.spectral_weights(module, recipe.arch) if norm == "spectral" else {}
    return Network.of(
        module,
        autocast=False,
        has_heads=isinstance(module, Heads),
        may_be_random=False,
        spectral=spectral,
        power_iterations=recipe.power_iterations,
    )


def _updates(recipe: Recipe) -> list[algorithm.Update]:
    if recipe.updates == "one-pass":
        return [algorithm.one_pass_update]
    updates: list[algorithm.Update] = [algorithm.critic_update] * recipe.critic_updates
    return updates + [algorithm.generator_update] * recipe.generator_updates


def step(
    recipe: Recipe,
    images: Images,
    device: torch.device,
    *,
    own: Own = NOTHING,
    networks: Networks | None = None,
    loader: str = "resident",
    micro_batch: int | None = None,
    world: World = ALONE,
    dtype: torch.dtype | None = None,
) -> Step:
    """`networks` is what the trial of the `own` ones found."""
    generator, critic, features = networks[:3] if networks else (None, None, None)
    if not (generator and critic):
        new_generator, new_critic = models.build(recipe, recipe.seed)
        generator = generator or _built_in(new_generator, recipe, recipe.generator_norm)
        critic = critic or _built_in(new_critic, recipe, recipe.critic_norm)
    objective = Objective(
        loss=own.loss or recipe.base_loss,
        loss_weight=recipe.loss_weight,
        penalty=recipe.penalty,
        critic_terms=own.critic_terms,
        generator_terms=own.generator_terms,
    )
    updates = _updates(recipe)
    needs_reals = [
        each is not algorithm.generator_update or objective.generator_needs_reals for each in updates
    ]
    iterations = recipe.muon_iterations if recipe.optimiser == "muon" else 0
    optimiser = Optimiser((recipe.beta1, recipe.beta2), recipe.weight_decay, iterations)
    return Step(
        generator,
        critic,
        ImageBatches(recipe, images, needs_reals, loader, device, world),
        objective,
        partial(schedule, recipe),
        device=device,
        dtype=dtype or half.DTYPES[recipe.precision],
        updates=updates,
        generator_optimiser=optimiser,
        critic_optimiser=optimiser,
        features=features,
        averaged=recipe.average > 0,
        micro_batch=micro_batch,
        seed=recipe.seed,
        world=world,
    )
