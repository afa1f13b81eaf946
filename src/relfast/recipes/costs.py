"""Estimates of a run's work, and the settings that follow from them.

They come from the networks' shapes and never from a clock, so the same command makes the same choices.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from relfast import models
from relfast.engine import muon
from relfast.losses.names import LOSSES
from relfast.models.architecture import Architecture
from relfast.recipes.config import Config, Recipe
from relfast.system import fields, hardware

# Passes of the critic in its update: forward, input gradient, tangent and weight gradient, by batch.
_CRITIC_PASSES = {None: 6, "r1": 7, "r1r2": 8, "gp": 10}

# docs/speed.md has the measurements behind the CPU's figures. The GPU's are estimates.
_CPU_FLOPS_PER_SECOND = 3e11
# For each multiprocessor, by generation: half of the float32 peak, and a tenth of the tensor cores'.
_FLOAT32_FLOPS_PER_SECOND = {7: 1e11, 8: 1.5e11, 9: 2e11}
_TENSOR_FLOPS_PER_SECOND = {7: 1.5e11, 8: 3e11, 9: 6e11}
_SHORTEST_STEP = {"cpu": 2e-3, "cuda": 5e-4}
_COMPILE_SECONDS = {"cpu": 25, "cuda": 60}
_COMPILE_GAINS = {"cpu": (0.02, 0.1), "cuda": (0.3, 0.3)}  # For other steps, and for closed-form ones.


class Cost(NamedTuple):
    """Of one network, for one sample."""

    flops: int
    activations: int
    parameters: int
    muon_flops: int  # For one update, whatever the batch.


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
    hidden = [network.get_parameter(name) for name in models.hidden_weights(network)]
    muon_flops = sum(muon.flops(len(weight), weight[0].numel()) for weight in hidden)
    return Cost(flops, activations, sum(parameter.numel() for parameter in network.parameters()), muon_flops)


@functools.cache
def _network_costs(a: Architecture) -> tuple[Cost, Cost]:
    with torch.device("meta"):
        images = torch.empty(2, a.channels * a.pack, a.size.height, a.size.width)
        generator = _cost(models.build_generator(a), torch.empty(2, a.latent))
        return generator, _cost(models.build_critic(a), images)


def network_costs(a: Architecture) -> tuple[Cost, Cost]:
    """The generator's and the critic's. Nothing is allocated, however large they are."""
    return _network_costs(Architecture(**{name: getattr(a, name) for name in fields.names(Architecture)}))


def step_flops(recipe: Recipe) -> int:
    """The arithmetic of the closed-form step's gradients: the least that its algorithm needs."""
    generator, critic = network_costs(recipe)
    critic_update = _CRITIC_PASSES[recipe.penalty] * critic.flops + recipe.pack * generator.flops
    if recipe.updates == "one-pass":
        return recipe.batch_size * (critic_update + 2 * recipe.pack * generator.flops)
    plain = recipe.base_loss in LOSSES and LOSSES[recipe.base_loss].form == "plain"
    generator_update = (2 if plain else 3) * critic.flops + 3 * recipe.pack * generator.flops
    return recipe.batch_size * (
        recipe.critic_updates * critic_update + recipe.generator_updates * generator_update
    )


def optimiser_flops(recipe: Recipe) -> int:
    """Of one step. Adam's are too few to count."""
    if recipe.optimiser != "muon":
        return 0
    generator, critic = network_costs(recipe)
    return recipe.critic_updates * critic.muon_flops + recipe.generator_updates * generator.muon_flops


def card_flops_per_second(device: torch.device, precision: str) -> float:
    generation = min(9, max(7, torch.cuda.get_device_capability(device)[0]))
    has_it = {"bf16": hardware.has_bfloat16(device), "fp16": hardware.has_tensor_cores(device)}
    rates = _TENSOR_FLOPS_PER_SECOND if has_it.get(precision) else _FLOAT32_FLOPS_PER_SECOND
    return rates[generation] * torch.cuda.get_device_properties(device).multi_processor_count


def step_seconds(config: Config) -> float:
    device = torch.device(config.device)
    rate = card_flops_per_second(device, config.precision) if device.type == "cuda" else _CPU_FLOPS_PER_SECOND
    return max((step_flops(config) + optimiser_flops(config)) / rate, _SHORTEST_STEP[device.type])


def run_seconds(config: Config) -> float:
    return min((config.steps or math.inf) * step_seconds(config), config.max_seconds or math.inf)


def is_worth_compiling(config: Config) -> bool:
    device = torch.device(config.device)
    closed_form = config.penalty is not None and config.critic_norm != "batch" and config.activation == "relu"
    compiled_share = step_flops(config) / (step_flops(config) + optimiser_flops(config))
    saved = _COMPILE_GAINS[device.type][closed_form] * compiled_share * run_seconds(config)
    return saved > _COMPILE_SECONDS[device.type] and hardware.can_compile(device)
