"""The calls of the critic that one update needs: one for each batch, and any that its penalty adds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relfast.losses import arguments, penalties, twice, weighting
from relfast.losses.arguments import Logits
from relfast.losses.names import MIXED, PENALTIES, REAL
from relfast.losses.twice import InputGradients, Pass
from relfast.losses.weighting import Weighting
from relfast.system.errors import UserError

# It takes the passes, whether the loss is made from their logits, and whether the caller holds tensors from
# inside the critic.
Differentiate = Callable[[Sequence[Pass], bool, bool], InputGradients]


class Call(NamedTuple):
    x: Tensor
    output: Any
    picked: Any  # The logits, nested as they came.
    logits: list[Tensor]


class Critic(NamedTuple):
    """The critic, with what it is given besides a batch."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None
    pick: Callable[[Any], Logits] | None

    def __call__(self, batch: Tensor, penalised: bool = False) -> Call:
        x, output = twice.call(self.function, batch, self.args, self.kwargs, penalised)
        picked = output if self.pick is None else self.pick(output)
        advice = "Pick the logits of every scale with logits=lambda output: ..."
        return Call(x, output, picked, arguments.check_critic_output(picked, advice, penalised))

    def first(self, count: int, of: int) -> "Critic":
        """For the first samples of a batch."""
        if count == of:
            return self
        cut = twice.map_tensors(lambda x: x[:count] if x.shape[:1] == (of,) else x, (self.args, self.kwargs))
        return Critic(self.function, *cut, self.pick)  # type: ignore[call-arg]


class Passes:
    """Calls the critic on the reals and on the fakes. Call `penalise` before reading `for_loss`."""

    def __init__(
        self,
        critics: Sequence[Critic],
        batches: tuple[Tensor, Tensor],
        kind: str | None,
        share: float,
        noise_scale: float | None,
        mask: Logits | None,
        sample_weights: Tensor | None,
    ) -> None:
        self._critics, self._batches = critics, [batch.detach() for batch in batches]
        self._kind, self._share, self._noise_scale = kind, share, noise_scale
        self.penalised = PENALTIES[kind].batches if kind else range(0)
        # Whether the penalty is taken from the passes that give the loss.
        self._reuses = share == 1 and MIXED not in self.penalised
        self._calls, self._states = [], []
        for side, (critic, batch) in enumerate(zip(critics, self._batches, strict=True)):
            reused = self._reuses and side in self.penalised
            self._states.append(penalties.RandomState(batch.device) if reused and noise_scale else None)
            self._calls.append(critic(batch, penalised=reused and not noise_scale))
        self.for_loss = [call.logits for call in self._calls]
        self._masked = mask is not None
        self._scales = weighting.for_scales(arguments.pairs(*self.for_loss), mask, sample_weights, False)
        if self._scales[0] is not weighting.UNWEIGHTED and len(self.for_loss[REAL][0]) != len(batches[REAL]):
            raise UserError(
                f"a mask or sample_weights needs logits with the {len(batches[REAL])} samples first, "
                f"not {list(self.for_loss[REAL][0].shape)}"
            )

    def penalise(self, differentiate: Differentiate, exposed: bool) -> InputGradients:
        """Each penalised batch's input gradients or, with noise, each sample's slope along its noise."""
        if self._kind is None:
            return InputGradients([], [], "autograd", None)
        real, fake = (self._first(batch) for batch in self._batches)
        points = zip(self.penalised, penalties.penalised(real, fake, self._kind), strict=True)
        if self._noise_scale:
            slopes = [self._slopes(side, x, self._noise_scale) for side, x in points]
            return InputGradients([], slopes, "finite differences", None)
        calls = [self._calls[side] if self._reuses else self._critic(side, x)(x, True) for side, x in points]
        found = differentiate([Pass(call.x, self._hidden(call)) for call in calls], self._reuses, exposed)
        if self._reuses:
            for side, logits in zip(self.penalised, found.logits, strict=True):
                self.for_loss[side] = logits
        return found

    def weighting(self, count: int) -> Weighting:
        """That of a penalty on the first samples."""
        return weighting.for_penalty(self._scales).first(count)

    def logits(self) -> list[Any]:
        """Those of the reals and of the fakes, nested as the critic gave them."""
        if self._masked:
            return [call.picked for call in self._calls]
        return [
            arguments.nested(iter(x), call.picked) for x, call in zip(self.for_loss, self._calls, strict=True)
        ]

    def outputs(self) -> list[Any]:
        return self.logits() if self._critics[REAL].pick is None else [call.output for call in self._calls]

    def _first(self, batch: Tensor) -> Tensor:
        if self._share == 1:
            return batch
        return batch[: max(1, math.ceil(round(self._share * len(batch), 6)))]  # 0.07 × 100 is just over 7.

    def _critic(self, side: int, x: Tensor) -> Critic:
        side = REAL if side == MIXED else side
        return self._critics[side].first(len(x), of=len(self._batches[side]))

    def _hidden(self, call: Call) -> list[Tensor]:
        return [scale.first(len(call.x)).hide(y) for y, scale in zip(call.logits, self._scales, strict=True)]

    def _slopes(self, side: int, x: Tensor, noise_scale: float) -> Tensor:
        critic, noisy = self._critic(side, x), x + noise_scale * torch.randn_like(x)
        state = self._states[side] or penalties.RandomState(x.device)
        before = self._calls[side] if self._reuses else critic(x)
        with state.replayed():
            after = critic(noisy)
        return penalties.slopes(self._hidden(before), self._hidden(after), len(x), noise_scale)
