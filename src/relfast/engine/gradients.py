"""The networks' gradients from one batch. These functions change no state, so they can be compiled.

There are three phases: the logits, the weight that the loss gives each, and the gradients. Only the middle
one needs the whole batch, so the others can be split over ranks and micro-batches.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from relfast.engine.batch import Batch, fakes, reals
from relfast.losses.names import CustomLoss, resolve
from relfast.models.layers import latent
from relfast.ops.critic_pass import CriticPass, examine
from relfast.ops.losses import discriminator_loss, generator_loss
from relfast.recipes.config import Recipe
from relfast.system.world import World

Role = Literal["critic", "generator", "both"]


class Factors(NamedTuple):
    """What multiplies each term of the gradients."""

    critic: Tensor
    generator: Tensor
    penalty: Tensor


class Verdict(NamedTuple):
    """The whole batch's logits and losses, and each loss's derivative at the logits of a part of it."""

    real: Tensor
    fake: Tensor
    loss_d: Tensor | None
    loss_g: Tensor | None
    w_d: Tensor | None  # A row for the reals, and one for the fakes.
    w_g: Tensor | None

    def part(self, number: int, parts: int) -> "Verdict":
        w_d, w_g = (None if w is None else w.chunk(parts, -1)[number] for w in (self.w_d, self.w_g))
        return self._replace(w_d=w_d, w_g=w_g)


class Result(NamedTuple):
    verdict: Verdict
    critic: tuple[Tensor, ...] = ()
    generator: tuple[Tensor, ...] = ()
    penalty: Tensor | None = None  # This part's share of the penalty, and of the mean norm.


class Gradients:
    def __init__(
        self, generator: nn.Module, critic: nn.Module, recipe: Recipe, loss: str | CustomLoss, world: World
    ) -> None:
        self._generator, self._critic, self._recipe, self._loss = generator, critic, recipe, loss
        self._generator_parameters = list(generator.parameters())
        self._critic_parameters = list(critic.parameters())
        like = self._generator_parameters[0]
        self._dtype, self._world = like.dtype, world
        spec = resolve(loss)
        # A plain generator loss ignores the reals, which saves a pass of the critic.
        self.generator_needs_reals = spec.form != "plain" or (isinstance(spec, CustomLoss) and bool(spec.g1))

        probe = like.new_zeros(2, recipe.size.height, recipe.size.width, recipe.channels * recipe.pack)
        labels = like.new_zeros(2, dtype=torch.int64) if recipe.classes else None
        self.traits = examine(critic, probe.permute(0, 3, 1, 2), [labels])

    def _reals(self, batch: Batch) -> Tensor:
        return reals(self._recipe, batch, self._dtype)

    def _fakes(self, batch: Batch) -> Tensor:
        inputs = latent(self._recipe, batch.noise, batch.labels).to(self._dtype)
        return fakes(self._recipe, batch, self._generator(inputs))

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        """A row for the reals, and one for the fakes."""
        return torch.stack([self._critic(x, batch.labels) for x in (self._reals(batch), self._fakes(batch))])

    @torch.enable_grad()
    def weigh(self, role: Role, real: Tensor, fake: Tensor, factors: Factors) -> Verdict:
        """The verdict on this rank's logits."""
        whole = self._world.joined(real.detach(), fake.detach())
        real, fake = (logits.detach().requires_grad_() for logits in whole)
        verdict = Verdict(*whole, None, None, None, None)
        loss_name, weight = self._loss, self._recipe.loss_weight
        if role != "generator":
            loss = discriminator_loss(real, fake, loss_name, weight=weight)
            w = torch.stack(torch.autograd.grad(loss, (real, fake), factors.critic))
            verdict = verdict._replace(loss_d=loss.detach(), w_d=w)
        if role != "critic":
            loss = generator_loss(
                whole[0] if self.generator_needs_reals else None, fake, loss_name, weight=weight
            )
            (w,) = torch.autograd.grad(loss, fake, factors.generator)
            verdict = verdict._replace(loss_g=loss.detach(), w_g=w)
        return verdict.part(self._world.rank, self._world.size)

    @torch.enable_grad()
    def __call__(self, role: Role, batch: Batch, factors: Factors, verdict: Verdict | None) -> Result:
        """The gradients from this batch, or from this micro-batch if the verdict has already been reached."""
        with torch.set_grad_enabled(role != "critic"):
            fake = self._fakes(batch)
        if role == "generator":
            logits = self._critic(fake, batch.labels)
            if verdict is None:
                with torch.no_grad():
                    real = (
                        self._critic(self._reals(batch), batch.labels)
                        if self.generator_needs_reals
                        else logits
                    )
                verdict = self.weigh(role, real, logits, factors)
            return Result(verdict, (), torch.autograd.grad(logits, self._generator_parameters, verdict.w_g))

        forward = CriticPass(
            self._critic,
            self._reals(batch),
            fake,
            [batch.labels],
            penalty=self._recipe.penalty,
            mix=batch.mix,
            traits=self.traits,
            one_pass=role == "both",
        )
        verdict = verdict or self.weigh(role, forward.real[0], forward.fake[0], factors)
        assert verdict.w_d is not None
        found = forward.gradients(
            self._critic_parameters,
            [verdict.w_d],
            factors.penalty,
            None if verdict.w_g is None else [verdict.w_g],
            share=len(fake) / self._recipe.batch_size,
        )
        result = Result(verdict, found.parameters)
        if found.penalty is not None and found.norm is not None:
            result = result._replace(penalty=torch.stack([found.penalty, found.norm]))
        if found.fake is not None:
            result = result._replace(
                generator=torch.autograd.grad(fake, self._generator_parameters, found.fake)
            )
        return result
