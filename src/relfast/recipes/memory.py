"""Refuses a run that cannot fit in its device's memory."""

import torch

from relfast.recipes.config import Config
from relfast.recipes.costs import network_costs
from relfast.system import hardware
from relfast.system.errors import UserError


def check(config: Config, images: int, ranks: int) -> None:
    """Refuse what certainly cannot fit. These are lower bounds."""
    generator, critic = network_costs(config)
    width, height = config.size
    samples = min(config.batch_size // ranks, config.micro_batch or config.batch_size)
    activations = samples * (2 * critic.activations + config.pack * generator.activations)
    held = images if config.loader == "resident" else 0
    needs = {
        "the images: use --loader cache": held * width * height * config.channels,
        "the networks: lower --generator-width or --critic-width": 18
        * (generator.parameters + critic.parameters),
        "a batch: lower --batch-size, or split it with --micro-batch": activations
        * (4 if config.precision == "fp32" else 2),
    }
    total, memory = sum(needs.values()), hardware.memory(torch.device(config.device))
    if total > memory:
        raise UserError(
            f"this run needs over {total / 1e9:,.0f} GB and {config.device} has {memory / 1e9:,.0f} GB. "
            f"Most of it is for {max(needs, key=needs.__getitem__)}"
        )
