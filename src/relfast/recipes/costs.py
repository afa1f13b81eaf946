"""Estimates of a run's work, and the settings that follow from them.

They come from counting the networks' arithmetic and never from a clock, so the same command makes the same
choices.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from relfast import models
from relfast.engine import muon
from relfast.engine.network import Network
from relfast.losses.names import LOSSES, critic_passes
from relfast.models.architecture import Architecture
from relfast.models.backbone import Backbone
from relfast.ops.critic_pass import examine
from relfast.recipes.config import Config
from relfast.system import fields, hardware
from relfast.system.size import SMALLEST, Size

# The CPU's figures are those of two Zen 5 cores. The GPU's are estimates.
_CPU_FLOPS_PER_SECOND = 3e11
# For each multiprocessor, by generation: half of the float32 peak, and a tenth of the tensor cores'.
_FLOAT32_FLOPS_PER_SECOND = {7: 1e11, 8: 1.5e11, 9: 2e11}
_TENSOR_FLOPS_PER_SECOND = {7: 1.5e11, 8: 3e11, 9: 6e11}
_SHORTEST_STEP = {"cpu": 2e-3, "cuda": 5e-4}
_COMPILE_SECONDS = {"cpu": 25, "cuda": 60}
_BACKBONE_COMPILE_FACTOR = 4  # It has more kernels, and a CPU that trains in float32 is an older one.
# The share of the gradients' time that compiling saves.
_GAIN, _BACKBONE_GAIN, _ONE_BATCH_GAIN, _SMALL_GAIN = 0.3, 0.15, 0.1, 0.02


class Cost(NamedTuple):
    """Of one network, for one sample."""

    flops: int
    activations: int
    parameters: int
    muon_flops: int = 0  # For one iteration, whatever the batch.


def measured(module: nn.Module, call: Callable[[], Any], samples: int) -> tuple[Any, Cost]:
    """What `call` returns, and what it cost this module."""
    sizes = []

    def count(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())

    layers = [each for each in module.modules() if any(x.ndim > 1 for x in each.parameters(recurse=False))]
    hooks = [
        layer.register_forward_hook(count)
        for layer in layers
        if not isinstance(layer, torch.jit.ScriptModule)
    ]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        output = call()
    for hook in hooks:
        hook.remove()
    parameters = sum(parameter.numel() for parameter in module.parameters())
    return output, Cost(counter.get_total_flops() // samples, sum(sizes) // samples, parameters)


def muon_flops(network: Network) -> int:
    weights = map(dict(network.module.named_parameters()).__getitem__, network.muon)
    return sum(muon.flops(len(weight), weight[0].numel()) for weight in weights)


def with_frozen_stage(critic: Cost, stage: Cost) -> Cost:
    """An update takes the frozen stage about three times, and the critic about eight."""
    return critic._replace(
        flops=critic.flops + stage.flops * 3 // 8,
        activations=critic.activations + stage.activations * 3 // 8,
    )


@functools.cache
def _of_built_in(a: Architecture, role: str) -> Cost:
    with torch.device("meta"):
        x, stage = torch.empty(2, a.channels * a.pack, a.size.height, a.size.width), None
        if role == "generator":
            module, x = models.build_generator(a), torch.empty(2, a.noise)
        else:
            module = models.build_critic(a)
            if a.backbone != "none":
                backbone = Backbone(a)
                x, stage = measured(backbone, functools.partial(backbone, x), 2)
        labels = torch.zeros(2, dtype=torch.int64) if a.classes else None
        cost = measured(module, lambda: module(x, labels), 2)[1]
    cost = cost._replace(muon_flops=muon_flops(Network.of(module)))
    return with_frozen_stage(cost, stage) if stage else cost


def of_built_in(architecture: Architecture, role: str) -> Cost:
    """Nothing is allocated, however large the network is."""
    return _of_built_in(fields.part(architecture, Architecture), role)


def flops_per_second(device: torch.device, precision: str) -> float:
    if device.type == "cpu":
        return _CPU_FLOPS_PER_SECOND
    generation = min(9, max(7, torch.cuda.get_device_capability(device)[0]))
    has_it = {"bf16": hardware.has_bfloat16(device), "fp16": hardware.has_tensor_cores(device)}
    rates = _TENSOR_FLOPS_PER_SECOND if has_it.get(precision) else _FLOAT32_FLOPS_PER_SECOND
    return rates[generation] * torch.cuda.get_device_properties(device).multi_processor_count


def _takes_one_batch(config: Config) -> bool:
    """Asked of a tiny critic of the same kind."""
    tiny = dataclasses.replace(
        config, size=Size(SMALLEST, SMALLEST), critic_width=2, generator_width=1, classes=0
    )
    like = torch.zeros(2, tiny.channels * tiny.pack, *tiny.size)
    return examine(models.build(tiny, seed=0)[1], like).one_batch


class Costs(NamedTuple):
    config: Config
    generator: Cost
    critic: Cost

    @classmethod
    def of(cls, config: Config) -> "Costs":
        """With relfast's own networks."""
        return cls(config, of_built_in(config, "generator"), of_built_in(config, "critic"))

    @property
    def device(self) -> torch.device:
        return torch.device(self.config.device)

    @property
    def step_flops(self) -> int:
        """The arithmetic of the closed-form step's gradients: the least that its algorithm needs."""
        config, generator, critic = self.config, self.config.pack * self.generator.flops, self.critic.flops
        critic_update = critic_passes(config.penalty) * critic + generator
        if config.updates == "one-pass":
            return config.batch_size * (critic_update + 2 * generator)
        plain = config.base_loss in LOSSES and LOSSES[config.base_loss].form == "plain"
        generator_update = (2 if plain else 3) * critic + 3 * generator
        return config.batch_size * (
            config.critic_updates * critic_update + config.generator_updates * generator_update
        )

    @property
    def optimiser_flops(self) -> int:
        """Of one step. Adam's are too few to count."""
        config = self.config
        if config.optimiser != "muon":
            return 0
        return config.muon_iterations * (
            config.critic_updates * self.critic.muon_flops
            + config.generator_updates * self.generator.muon_flops
        )

    @property
    def step_seconds(self) -> float:
        rate = flops_per_second(self.device, self.config.precision)
        return max((self.step_flops + self.optimiser_flops) / rate, _SHORTEST_STEP[self.device.type])

    @property
    def run_seconds(self) -> float:
        return min((self.config.steps or math.inf) * self.step_seconds, self.config.max_seconds or math.inf)

    def is_worth_compiling(self) -> bool:
        config, seconds = self.config, _COMPILE_SECONDS[self.device.type]
        # Others' networks tend to have many small operations, which the compiler joins.
        if self.device.type == "cuda" or "on" in (config.own_generator, config.own_critic):
            gain = _GAIN
        elif config.backbone != "none":
            gain = _BACKBONE_GAIN if config.precision == "fp32" else 0  # In bfloat16 it is no faster.
            seconds *= _BACKBONE_COMPILE_FACTOR
        elif config.penalty and _takes_one_batch(config):
            gain = _ONE_BATCH_GAIN
        else:
            gain = _SMALL_GAIN
        compiled_share = self.step_flops / max(1, self.step_flops + self.optimiser_flops)
        saved = gain * compiled_share * self.run_seconds
        return saved > seconds and hardware.can_compile(self.device)
