"""Each network's gradient from one batch. These functions change no state, so they can be compiled."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from relfast import reference
from relfast.config import Recipe
from relfast.names import PENALTY_TARGETS, CustomLoss, resolve
from relfast.ops.closed_form import ClosedForm, has_closed_form
from relfast.ops.input_gradient import input_gradient
from relfast.ops.losses import discriminator_loss, generator_loss
from relfast.ops.norm_penalty import gradient_norm_penalty

# Which of the real, fake and mixed batches each penalty is taken at.
_PENALISED = {"gp": (2, 3), "r1": (0, 1), "r1r2": (0, 2)}


class CriticResult(NamedTuple):
    gradients: tuple[Tensor, ...]
    loss: Tensor
    penalty: Tensor
    real: Tensor  # Logits.
    fake: Tensor


class GeneratorResult(NamedTuple):
    gradients: tuple[Tensor, ...]
    loss: Tensor


def _pack(images: Tensor, pack: int) -> Tensor:
    """Join images along their channels, channels-last."""
    if pack == 1:
        return images
    return torch.cat([part.permute(0, 2, 3, 1) for part in images.chunk(pack)], 3).permute(0, 3, 1, 2)


class Gradients:
    def __init__(
        self, generator: nn.Module, critic: nn.Module, recipe: Recipe, loss: str | CustomLoss
    ) -> None:
        self._generator, self._critic, self._recipe, self._loss = generator, critic, recipe, loss
        self._generator_parameters = list(generator.parameters())
        self._critic_parameters = list(critic.parameters())
        like = self._generator_parameters[0]
        self._dtype = like.dtype
        spec = resolve(loss)
        # A plain generator loss ignores the reals, which saves a pass of the critic.
        self.generator_needs_reals = spec.form != "plain" or (isinstance(spec, CustomLoss) and bool(spec.g1))
        self._penalty_weight = recipe.penalty_weight * (1 if recipe.penalty == "gp" else 0.5)

        probe = like.new_zeros(2, recipe.size.height, recipe.size.width, recipe.channels * recipe.pack)
        probe = probe.permute(0, 3, 1, 2).requires_grad_()
        self.joined = has_closed_form(critic(probe), probe)

    def _reals(self, images: Tensor) -> Tensor:
        wide = torch.promote_types(self._dtype, torch.float32)
        return _pack(images.to(wide).div_(127.5).sub_(1).to(self._dtype), self._recipe.pack)

    def _fakes(self, noise: Tensor) -> Tensor:
        return _pack(self._generator(noise.to(self._dtype)), self._recipe.pack)

    def _critic_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return discriminator_loss(real, fake, self._loss, weight=self._recipe.loss_weight)

    @torch.enable_grad()
    def critic(self, images: Tensor, noise: Tensor, mix: Tensor) -> CriticResult:
        with torch.no_grad():
            real, fake = self._reals(images), self._fakes(noise)
        kind = self._recipe.penalty
        batches = [real, fake, *(reference.penalised(real, fake, kind, mix) if kind == "gp" else [])]
        return self._closed_form(batches, kind) if self.joined and kind else self._by_batch(batches, kind)

    def _closed_form(self, batches: list[Tensor], kind: str) -> CriticResult:
        n = len(batches[0])
        images = torch.cat(batches).requires_grad_()
        logits = self._critic(images)

        real, fake = (logits[start : start + n].detach().requires_grad_() for start in (0, n))
        loss = self._critic_loss(real, fake)
        w = torch.cat(torch.autograd.grad(loss, (real, fake)))

        first, last = _PENALISED[kind]
        backward = ClosedForm(logits, images, w, slice(first * n, last * n))
        g = backward.input_gradient.requires_grad_()
        penalty = gradient_norm_penalty(g, PENALTY_TARGETS[kind]) * (last - first)
        (v,) = torch.autograd.grad(penalty * self._penalty_weight, g)

        gradients = backward.gradients(self._critic_parameters, v)
        return CriticResult(gradients, loss.detach(), penalty.detach(), real.detach(), fake.detach())

    def _by_batch(self, batches: list[Tensor], kind: str | None) -> CriticResult:
        """For any critic. Each batch goes through on its own, so batch norm sees its own statistics."""
        penalised = range(*_PENALISED[kind]) if kind else range(0)
        for index in penalised:
            batches[index].requires_grad_()
        logits = self._critic(torch.cat(batches)).chunk(2) if self.joined else [*map(self._critic, batches)]
        loss = total = self._critic_loss(logits[0], logits[1])
        penalty = torch.zeros_like(loss)
        if kind:
            slopes = (input_gradient(logits[index], batches[index]) for index in penalised)
            penalty = sum((gradient_norm_penalty(g, PENALTY_TARGETS[kind]) for g in slopes), penalty)
            total = loss.add(penalty, alpha=self._penalty_weight)
        gradients = torch.autograd.grad(total, self._critic_parameters)
        return CriticResult(
            gradients, loss.detach(), penalty.detach(), logits[0].detach(), logits[1].detach()
        )

    @torch.enable_grad()
    def generator(self, images: Tensor, noise: Tensor) -> GeneratorResult:
        with torch.no_grad():
            real = self._critic(self._reals(images)) if self.generator_needs_reals else None
        fake = self._critic(self._fakes(noise))
        loss = generator_loss(real, fake, self._loss, weight=self._recipe.loss_weight)
        return GeneratorResult(torch.autograd.grad(loss, self._generator_parameters), loss.detach())
