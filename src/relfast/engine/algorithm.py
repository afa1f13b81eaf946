"""The algorithm: the paper's alternating updates (Algorithms 1 and 2), or one pass for both networks.

The three updates only compute gradients, so they can be compiled. A micro-batch is given its `losses`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from relfast.engine.batch import Batch
from relfast.engine.gan import Gan, Gradients, Losses, Scales


class Result(NamedTuple):
    losses: Losses
    critic: Gradients | None = None
    generator: Gradients | None = None


Update = Callable[[Gan, Batch, Scales, Losses | None], Result]


def critic_update(gan: Gan, batch: Batch, scales: Scales, losses: Losses | None) -> Result:
    with torch.no_grad():
        fakes = gan.fakes(batch, gan.generate(batch))
    forward = gan.critic_pass(batch, fakes)
    losses = losses or gan.losses(forward.real, forward.fake, scales)
    return Result(losses, critic=gan.critic_backward(forward, losses, scales)[0])


def generator_update(gan: Gan, batch: Batch, scales: Scales, losses: Losses | None) -> Result:
    images = gan.generate(batch)
    fake = gan.logits(gan.fakes(batch, images), batch.labels)
    if losses is None:
        with torch.no_grad():
            real = gan.logits(gan.reals(batch), batch.labels) if gan.objective.generator_needs_reals else fake
        losses = gan.losses(real, fake, scales)
    return Result(losses, generator=gan.generator_backward(images, fake, losses.of_generator, scales))


def one_pass_update(gan: Gan, batch: Batch, scales: Scales, losses: Losses | None) -> Result:
    images = gan.generate(batch)
    fakes = gan.fakes(batch, images)
    forward = gan.critic_pass(batch, fakes, one_pass=True)
    losses = losses or gan.losses(forward.real, forward.fake, scales)
    # The critic's backward pass has reached the fakes, so the generator needs no pass of the critic.
    critic, at_fakes = gan.critic_backward(forward, losses, scales)
    return Result(losses, critic, gan.generator_backward(images, fakes, at_fakes, scales))


def step(
    gan: Gan, updates: Iterable[tuple[Update, Batch]], rates: Tensor, backward: Callable[..., None]
) -> None:
    """`backward` runs an update, and leaves the whole batch's gradients with the networks."""
    lr_critic, lr_generator, penalty_weight, average_rate = rates
    for update, batch in updates:
        backward(update, batch, penalty_weight)
        if update is not generator_update:
            gan.critic.update(lr_critic)
        if update is not critic_update:
            gan.generator.update(lr_generator)
    gan.generator.move_average(average_rate)
