"""Estimates of a run's work, and the settings that follow from them.

They come from the networks' shapes and never from a clock, so the same command makes the same choices.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from relfast import models, settings
from relfast.config import Config, Recipe
from relfast.models.architecture import Architecture
from relfast.names import LOSSES

# Passes of the critic in its update: forward, input gradient, tangent and weight gradient, by batch.
_CRITIC_PASSES = {None: 6, "r1": 7, "r1r2": 8, "gp": 10}

# docs/speed.md has the measurements behind the CPU's figures. The GPU's are estimates.
_FLOPS_PER_SECOND = {"cpu": 3e11, "cuda": 3e13}
_SHORTEST_STEP = {"cpu": 2e-3, "cuda": 5e-4}
_COMPILE_SECONDS = {"cpu": 25, "cuda": 60}
_COMPILE_GAINS = {"cpu": (0.02, 0.1), "cuda": (0.3, 0.3)}  # For other steps, and for closed-form ones.


class Cost(NamedTuple):
    """Of one network, for one sample."""

    flops: int
    activations: int
    parameters: int


def _cost(network: nn.Module, x: Tensor) -> Cost:
    flops = activations = 0

    def count(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        nonlocal flops, activations
        positions = (inputs[0] if isinstance(layer, nn.ConvTranspose2d) else output).shape[2:].numel()
        flops += 2 * layer.get_parameter("weight").numel() * positions
        activations += output[0].numel()

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            layer.register_forward_hook(count)
    network(x)
    return Cost(flops, activations, sum(parameter.numel() for parameter in network.parameters()))


@functools.cache
def _network_costs(a: Architecture) -> tuple[Cost, Cost]:
    with torch.device("meta"):
        images = torch.empty(2, a.channels * a.pack, a.size.height, a.size.width)
        generator = _cost(models.build_generator(a), torch.empty(2, a.latent))
        return generator, _cost(models.build_critic(a), images)


def network_costs(a: Architecture) -> tuple[Cost, Cost]:
    """The generator's and the critic's. Nothing is allocated, however large they are."""
    return _network_costs(Architecture(**{name: getattr(a, name) for name in settings.names(Architecture)}))


def step_flops(recipe: Recipe) -> int:
    """The arithmetic of the closed-form step: the least that its algorithm needs."""
    generator, critic = network_costs(recipe)
    critic_update = _CRITIC_PASSES[recipe.penalty] * critic.flops + recipe.pack * generator.flops
    if recipe.updates == "one-pass":
        return recipe.batch_size * (critic_update + 2 * recipe.pack * generator.flops)
    plain = recipe.base_loss in LOSSES and LOSSES[recipe.base_loss].form == "plain"
    generator_update = (2 if plain else 3) * critic.flops + 3 * recipe.pack * generator.flops
    return recipe.batch_size * (
        recipe.critic_updates * critic_update + recipe.generator_updates * generator_update
    )


def step_seconds(config: Config) -> float:
    device = torch.device(config.device).type
    return max(step_flops(config) / _FLOPS_PER_SECOND[device], _SHORTEST_STEP[device])


def run_seconds(config: Config) -> float:
    return min((config.steps or math.inf) * step_seconds(config), config.max_seconds or math.inf)


def is_worth_compiling(config: Config) -> bool:
    device = torch.device(config.device).type
    closed_form = config.penalty is not None and config.critic_norm != "batch" and config.activation == "relu"
    return _COMPILE_GAINS[device][closed_form] * run_seconds(config) > _COMPILE_SECONDS[device]
