"""`critic_loss`, as the fused ops and the reference both offer it. They differ in three functions."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relfast.losses import arguments, twice
from relfast.losses.arguments import Logits, Mean, Pair, Weight
from relfast.losses.names import PENALTIES, PENALTY_AT, CustomLoss, resolve
from relfast.losses.passes import Critic, Differentiate, Passes
from relfast.losses.twice import InputGradients, Pass
from relfast.losses.weighting import UNWEIGHTED, Weighting


@dataclass(frozen=True)
class CriticLoss:
    """What `critic_loss` returns. Every tensor keeps its graph, except those in `per_sample`."""

    total: Tensor  # The loss plus the weighted penalty.
    loss: Tensor
    penalty: Tensor  # Before its weight, as `gradient_penalty` returns it. Zero if there is none.
    real: Any  # The logits: a tensor, or lists of them as the critic gave them.
    fake: Any
    real_output: Any  # All that the critic returned.
    fake_output: Any
    per_sample: dict[str, Tensor]  # "loss", and any of "r1", "r2" and "gp".
    method: str  # How the penalty is differentiated.
    obstacle: str | None  # What prevented a faster method.


def _without_graph(passes: Sequence[Pass], has_loss: bool, exposed: bool) -> InputGradients:
    return twice.by_autograd(passes, create_graph=False)


class Implementation(NamedTuple):
    discriminator_loss: Callable[..., Tensor]
    gradient_norm_penalty: Callable[..., Tensor]
    start_differentiating: Callable[[], Differentiate]  # Called before the critic is.

    @twice.outside_compiler
    def critic_loss(
        self,
        critic: Callable[..., Any],
        real: Tensor,
        fake: Tensor,
        loss: str | CustomLoss = "rasgan",
        *,
        penalty_weight: float | Tensor = 10.0,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        fake_args: Sequence[Any] | None = None,
        logits: Callable[[Any], Logits] | None = None,
        penalty: str | None = None,
        penalty_share: float = 1.0,
        noise_scale: float | None = None,
        weight: Weight = 1.0,
        mean: Mean = "overall",
        labels: Pair | None = None,
        mask: Logits | None = None,
        sample_weights: Tensor | None = None,
        per_sample: bool = False,
    ) -> CriticLoss:
        """The critic's loss and gradient penalty together, from one pass of each batch.

        Args:
            critic: Called as `critic(x, *args, **kwargs)`, on the reals and then on the fakes. It returns a
                tensor of logits, or lists of them with one for each scale.
            real, fake: Batches of samples of any shape. They are detached, and never changed.
            loss: A name, with or without a penalty, such as "rsgan-r1r2", or a `CustomLoss`.
            penalty_weight: λ for "-gp". γ for the others, which add γ/2 times the penalty.
            fake_args: Replaces `args` for the fakes, if they have labels of their own.
            logits: Picks the logits from any other kind of output.
            penalty: "gp", "r1", "r2" or "r1r2", for a loss whose name has none, such as a `CustomLoss`.
            penalty_share: Below 1, the penalty gets its own pass, of this share of each batch.
            noise_scale: Estimates R1 and R2 by finite differences, with noise of this standard deviation.
            weight, mean, labels, mask, sample_weights: As for `discriminator_loss`.
            per_sample: Also gives each sample's loss and penalties, to log.
        """
        loss, kind = arguments.check_loss_and_penalty(loss, penalty)
        arguments.check_options(resolve(loss), weight, mean, labels)
        arguments.check_penalty_options(real, fake, kind, penalty_weight, penalty_share, noise_scale)
        wants_graph = twice.wants_graph()
        differentiate = self.start_differentiating() if wants_graph else _without_graph
        with twice.recording() if kind and not noise_scale else contextlib.nullcontext():
            mask, sample_weights, penalty_weight = twice.savable((mask, sample_weights, penalty_weight))
            critics = [
                Critic(critic, a, kwargs, logits) for a in (args, args if fake_args is None else fake_args)
            ]
            passes = Passes(critics, (real, fake), kind, penalty_share, noise_scale, mask, sample_weights)
            found = passes.penalise(differentiate, exposed=logits is not None or mask is not None)

            options: dict[str, Any] = {"weight": weight, "mean": mean, "labels": labels}
            options |= {"mask": mask, "sample_weights": sample_weights}
            value = self.discriminator_loss(*passes.for_loss, loss, **options)
            terms = [self._penalty(x, kind, noise_scale, passes.weighting(len(x))) for x in found.gradients]
            total, summed = value, sum(terms[1:], terms[0]) if terms else value.new_zeros(())
            if kind is not None:
                total = value + summed * (penalty_weight * PENALTIES[kind].factor)

        logged = {}
        if per_sample:
            with torch.no_grad():
                logged["loss"] = self.discriminator_loss(*passes.for_loss, loss, **options, per_sample=True)
                for batch, x in zip(passes.penalised, found.gradients, strict=True):
                    each = passes.weighting(len(x))._replace(per_sample=True)
                    logged[PENALTY_AT[batch]] = self._penalty(x, kind, noise_scale, each)
        parts = {"total": total, "loss": value, "penalty": summed}
        parts |= zip(("real", "fake"), passes.logits(), strict=True)
        parts |= zip(("real_output", "fake_output"), passes.outputs(), strict=True)
        if not wants_graph:
            parts = twice.map_tensors(Tensor.detach, parts)
        return CriticLoss(**parts, per_sample=logged, method=found.method, obstacle=found.obstacle)

    def _penalty(self, found: Tensor, kind: Any, noise_scale: float | None, weighting: Weighting) -> Tensor:
        """From one batch's input gradients or, with noise, its slopes."""
        if noise_scale:
            return weighting.mean(found.square())
        if weighting is UNWEIGHTED:
            return self.gradient_norm_penalty(found, PENALTIES[kind].target)
        return weighting.mean(self.gradient_norm_penalty(found, PENALTIES[kind].target, per_sample=True))
