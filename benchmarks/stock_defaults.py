"""A default recipe in tuned stock PyTorch: the same networks, precision, updates, augmentation and optimiser.

It has channels-last, autocast and fused Adam. It compiles all but the passes that are differentiated twice,
which torch.compile refuses.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.stock_optimiser import StockOptimiser
from relfast import models, reference
from relfast.engine import half
from relfast.ops import plain_augment
from relfast.runs.plan import Plan


class StockDefaults:
    def __init__(self, run: Plan, compiled: bool) -> None:
        self._config = config = run.config
        assert (config.penalty, config.updates) in (("gp", "alternating"), ("r1r2", "one-pass"))
        self._device, self._dtype = torch.device(config.device), half.DTYPES[config.precision]
        generator, critic = (
            network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            for network in models.build(config, config.seed)
        )
        self._images = torch.from_numpy(run.images.all()).to(self._device).permute(0, 3, 1, 2)
        self._of_generator, self._of_critic = (
            StockOptimiser(network, self._dtype, config.muon_iterations, compiled)
            for network in (generator, critic)
        )
        self._weights = list(generator.parameters())
        self._average = [weight.detach().clone() for weight in self._weights]
        self._backbone = None
        if features := run.networks.features:
            backbone = copy.deepcopy(features.module).requires_grad_(False)
            self._backbone = backbone.to(self._device, self._dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._critic = critic

        def tuned(function: Callable[..., Any], compiled: bool = compiled) -> Callable[..., Any]:
            cast = torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32, False)
            return cast(torch.compile(function, dynamic=False) if compiled else function)

        self._fakes = tuned(lambda noise: self._views(generator(noise)))
        self._reals = tuned(lambda numbers: self._views(self._images[numbers] / 127.5 - 1))
        self._judge, self._judge_twice = tuned(self._logits), tuned(self._logits, compiled=False)

    def _views(self, x: Tensor) -> list[Tensor]:
        x = x.to(self._dtype)
        if kinds := plain_augment.kinds(self._config.augment):
            x = plain_augment.augment(x, torch.rand(len(x), plain_augment.UNIFORMS, device=x.device), kinds)
        return self._backbone(x) if self._backbone else [x]

    def _logits(self, views: list[Tensor]) -> list[Tensor]:
        return [x.float() for x in (self._critic(views) if self._backbone else [self._critic(*views)])]

    def _batch(self) -> tuple[list[Tensor], list[Tensor]]:
        size = self._config.batch_size
        numbers = torch.randint(len(self._images), [size], device=self._device)
        return self._reals(numbers), self._fakes(torch.randn(size, self._config.noise, device=self._device))

    def _slopes(self, views: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The logits, and the norms of their gradients for each view."""
        logits = self._judge_twice([x.requires_grad_() for x in views])
        gradients = torch.autograd.grad(torch.stack(logits).sum(), views, create_graph=True)
        norms = [torch.linalg.vector_norm(g, dim=(1, 2, 3), dtype=torch.float32) for g in gradients]
        return logits, torch.stack(norms)

    def __call__(self) -> None:
        config, size = self._config, self._config.batch_size
        with torch.set_grad_enabled(config.updates == "one-pass"):
            reals, fakes = self._batch()
        both = [torch.cat([real, fake.detach()]) for real, fake in zip(reals, fakes, strict=True)]
        if config.penalty == "gp":
            mix = torch.rand(size, 1, 1, 1, device=self._device, dtype=self._dtype)
            logits, norms = self._judge(both), self._slopes([torch.lerp(fakes[0], reals[0], mix)])[1]
            penalty = (norms - 1).square().mean()
        else:
            logits, norms = self._slopes(both)
            penalty = norms.square().mean()
        real, fake = [x[:size] for x in logits], [x[size:] for x in logits]
        loss = reference.discriminator_loss(real, fake, config.base_loss) + config.penalty_weight * penalty
        self._of_critic.descend(loss, config.lr_critic)

        self._critic.requires_grad_(False)
        if config.updates == "alternating":
            reals, fakes = self._batch()
            real = self._judge(reals)
        loss = reference.generator_loss([x.detach() for x in real], self._judge(fakes), config.base_loss)
        self._of_generator.descend(loss, config.lr_generator)
        self._critic.requires_grad_(True)
        with torch.no_grad():
            torch._foreach_lerp_(self._average, self._weights, 0.01)
