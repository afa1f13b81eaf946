"""A critic as independent judges, each with its own view of the images and its own weights.

Most critics are one judge. Heads that share nothing are several, so each takes the fastest pass that it
allows. Their penalties are averaged, as their losses are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relfast.engine.batch import Batch
from relfast.engine.objective import Terms
from relfast.ops.critic_pass import CriticPass, Traits


class Judge(NamedTuple):
    logits: Callable[[Tensor, Tensor | None], list[Tensor]]
    parameters: Sequence[Tensor]
    traits: Traits


class Found(NamedTuple):
    parameters: tuple[Tensor, ...]
    shares: Terms
    at_fakes: list[Tensor]  # For each view, after a pass that serves both updates.


def _mean(values: list[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else torch.stack(values).mean()


class Passes:
    """A `CriticPass` of each judge. `real` and `fake` are all their logits."""

    def __init__(
        self,
        judges: Sequence[Judge],
        reals: Sequence[Tensor],
        fakes: Sequence[Tensor],
        batch: Batch,
        penalty: str | None,
        one_pass: bool,
    ) -> None:
        self._judges = judges
        self._passes = [
            CriticPass(
                logits,
                real,
                fake,
                [batch.labels],
                penalty=penalty,
                mix=batch.mix,
                traits=traits,
                one_pass=one_pass,
            )
            for (logits, _, traits), real, fake in zip(judges, reals, fakes, strict=True)
        ]
        self.real = [logits for each in self._passes for logits in each.real]
        self.fake = [logits for each in self._passes for logits in each.fake]

    def gradients(
        self,
        of_logits: Sequence[Tensor],
        penalty_scale: Tensor,
        of_fake_logits: Sequence[Tensor],
        share: float,
    ) -> Found:
        """The arguments are those of `CriticPass.gradients`."""
        if len(self._judges) > 1:
            penalty_scale = penalty_scale / len(self._judges)
        found, start = [], 0
        for judge, each in zip(self._judges, self._passes, strict=True):
            its = slice(start, start + len(each.real))
            start = its.stop
            found.append(
                each.gradients(judge.parameters, of_logits[its], penalty_scale, of_fake_logits[its], share)
            )
        penalties = [each.penalty for each in found if each.penalty is not None]
        norms = [each.norm for each in found if each.norm is not None]
        return Found(
            tuple(gradient for each in found for gradient in each.parameters),
            {"penalty": _mean(penalties), "gradient_norm": _mean(norms)} if penalties else {},
            [each.fake for each in found if each.fake is not None],
        )
