"""The networks' gradients from one batch. These functions change no state, so they can be compiled.

There are three phases: the logits, the weight that the loss gives each, and the gradients. Only the middle
one needs the whole batch, so the others can be split over ranks and micro-batches.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from relfast import reference
from relfast.config import Recipe
from relfast.models.layers import latent
from relfast.names import PENALTY_TARGETS, CustomLoss, resolve
from relfast.ops.closed_form import ClosedForm, has_closed_form
from relfast.ops.input_gradient import input_gradient
from relfast.ops.losses import discriminator_loss, generator_loss
from relfast.ops.norm_penalty import gradient_norm_penalty
from relfast.training.batch import Batch, fakes, reals
from relfast.world import World

Role = Literal["critic", "generator", "both"]
# Which of the real, fake and mixed batches each penalty is taken at.
_PENALISED = {None: range(1, 1), "gp": range(2, 3), "r1": range(1), "r1r2": range(2)}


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
        self._dtype, self._world, self._penalised = like.dtype, world, _PENALISED[recipe.penalty]
        spec = resolve(loss)
        # A plain generator loss ignores the reals, which saves a pass of the critic.
        self.generator_needs_reals = spec.form != "plain" or (isinstance(spec, CustomLoss) and bool(spec.g1))

        probe = like.new_zeros(2, recipe.size.height, recipe.size.width, recipe.channels * recipe.pack)
        probe = probe.permute(0, 3, 1, 2).requires_grad_()
        labels = like.new_zeros(2, dtype=torch.int64) if recipe.classes else None
        self.joined = has_closed_form(critic(probe, labels), probe)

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

        batches = [self._reals(batch), fake.detach()]
        if self._recipe.penalty == "gp":
            batches += reference.penalised(batches[0], batches[1], "gp", batch.mix)
        way = self._closed_form if self.joined and (self._penalised or role == "both") else self._by_batch
        result, at_fakes = way(role, batches, batch.labels, factors, verdict)
        if at_fakes is None:
            return result
        return result._replace(generator=torch.autograd.grad(fake, self._generator_parameters, at_fakes))

    def _together(self, images: Tensor, labels: Tensor | None) -> Tensor:
        return self._critic(images, None if labels is None else labels.repeat(len(images) // len(labels)))

    def _penalty(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """These samples' share of the penalty, and that again with their share of the mean norm."""
        share = len(g) / self._recipe.batch_size
        penalty = gradient_norm_penalty(g, PENALTY_TARGETS[str(self._recipe.penalty)]) * share
        norms = torch.linalg.vector_norm(g.detach(), dim=(1, 2, 3), dtype=penalty.dtype)
        return penalty, torch.stack([penalty.detach(), norms.mean() * (share / len(self._penalised))])

    def _closed_form(
        self,
        role: Role,
        batches: list[Tensor],
        labels: Tensor | None,
        factors: Factors,
        verdict: Verdict | None,
    ) -> tuple[Result, Tensor | None]:
        """The critic's gradient, and for the role "both" the generator's loss's gradient at the fakes."""
        n = len(batches[0])
        images = torch.cat(batches).requires_grad_()
        logits = self._together(images, labels)
        verdict = verdict or self.weigh(role, logits[:n], logits[n : 2 * n], factors)
        assert verdict.w_d is not None

        first, last = self._penalised.start * n, self._penalised.stop * n
        wanted = slice(min(first, n), max(last, 2 * n)) if role == "both" else slice(first, last)
        backward = ClosedForm(logits, images, verdict.w_d.flatten(), slice(first, last), wanted)
        g, v, report, at_fakes = backward.input_gradient, None, None, None
        if self._penalised:
            penalised = g[first - wanted.start : last - wanted.start].requires_grad_()
            penalty, report = self._penalty(penalised)
            (v,) = torch.autograd.grad(penalty, penalised, factors.penalty)
        if verdict.w_g is not None:
            # The critic's own pass has given ∂C/∂x at the fakes, so the generator needs no pass of it.
            at_fakes = (g[n - wanted.start :][:n] * verdict.w_g.view(-1, 1, 1, 1)).to(self._dtype)
        return Result(verdict, backward.gradients(self._critic_parameters, v), (), report), at_fakes

    def _by_batch(
        self,
        role: Role,
        batches: list[Tensor],
        labels: Tensor | None,
        factors: Factors,
        verdict: Verdict | None,
    ) -> tuple[Result, Tensor | None]:
        """The same for any critic. Each batch goes through alone, so batch norm sees its own statistics."""
        for index in [*self._penalised, *[1] * (role == "both")]:
            batches[index].requires_grad_()
        if self.joined:
            logits = list(self._together(torch.cat(batches), labels).chunk(2))
        else:
            logits = [self._critic(x, labels) for x in batches]
        verdict = verdict or self.weigh(role, logits[0], logits[1], factors)
        assert verdict.w_d is not None

        outputs, seeds, report, at_fakes = logits[:2], list(verdict.w_d), None, None
        if verdict.w_g is not None:
            (at_fakes,) = torch.autograd.grad(logits[1], batches[1], verdict.w_g, retain_graph=True)
        for index in self._penalised:
            penalty, share = self._penalty(input_gradient([logits[index]], batches[index]))
            outputs, seeds = [*outputs, penalty], [*seeds, factors.penalty]
            report = share if report is None else report + share
        return Result(
            verdict, torch.autograd.grad(outputs, self._critic_parameters, seeds), (), report
        ), at_fakes
