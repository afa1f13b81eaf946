"""The loop that a careful user would write around their own networks, with R1 and R2 on every step."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from relfast import reference
from relfast.recipes.config import Config


class CarefulLoop:
    """Channels-last, autocast, fused Adam, one pass for the loss and the penalty, and an average."""

    def __init__(
        self, generator: nn.Module, critic: nn.Module, images: Tensor, config: Config, compiled: bool
    ) -> None:
        self.config, self.device = config, torch.device(config.device)
        self.generator, self.critic = (
            network.to(self.device).to(memory_format=torch.channels_last) for network in (generator, critic)
        )
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.images = images.to(self.device).contiguous(memory_format=torch.channels_last)
        self.generator_adam, self.critic_adam = (
            torch.optim.Adam(
                network.parameters(),
                lr,
                (config.beta1, config.beta2),
                fused=True,
                capturable=self.images.is_cuda,
            )
            for network, lr in ((generator, config.lr_generator), (critic, config.lr_critic))
        )
        # Compiled code has no second derivative, so the critic's own update stays eager.
        self.generate, self.judge = (self._autocast(network, compiled) for network in (generator, critic))
        self.judge_twice = self._autocast(critic, compiled=False)

    def _autocast(self, network: nn.Module, compiled: bool) -> Callable[[Tensor], Tensor]:
        half = torch.autocast(
            self.device.type, torch.bfloat16, self.config.precision == "bf16", cache_enabled=False
        )
        return half(torch.compile(network, dynamic=False) if compiled else network)

    def _batch(self) -> tuple[Tensor, Tensor]:
        size = self.config.batch_size
        real = self.images[torch.randint(len(self.images), [size], device=self.device)] / 127.5 - 1
        return real, self.generate(torch.randn(size, self.config.noise, device=self.device))

    def __call__(self) -> None:
        config = self.config
        self.critic.requires_grad_(True).zero_grad()
        with torch.no_grad():
            batches = self._batch()
        real, fake = (self.judge_twice(x.requires_grad_()) for x in batches)
        slopes = torch.autograd.grad(real.sum() + fake.sum(), batches, create_graph=True)
        penalty = sum(slope.float().square().sum() for slope in slopes) / config.batch_size
        loss = (
            reference.discriminator_loss(real, fake, config.base_loss) + config.penalty_weight / 2 * penalty
        )
        loss.backward(inputs=list(self.critic.parameters()))
        self.critic_adam.step()

        self.critic.requires_grad_(False)
        self.generator.zero_grad()
        real, fake = map(self.judge, self._batch())
        reference.generator_loss(real, fake, config.base_loss).backward()
        self.generator_adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average.parameters()), list(self.generator.parameters()), 0.01)
