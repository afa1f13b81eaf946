"""A critic's update in two phases, for a trainer that does its own differentiating.

    traits = examine(critic, real, [labels])  # Once.
    forward = CriticPass(critic, real, fake, [labels], penalty="r1r2", traits=traits)
    of_logits = ...  # The loss's gradients, from forward.real and forward.fake, and from other ranks' logits.
    found = forward.gradients(parameters, of_logits, penalty_scale)

It has the rules and the closed form of `critic_loss`. A pass never reads from the device, draws no random
numbers if it is given `mix`, keeps no graph afterwards, and can be traced by `make_fx`.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from relfast.losses import arguments, penalties, twice
from relfast.losses.arguments import Logits
from relfast.losses.names import FAKE, MIXED, PENALTIES, REAL
from relfast.ops import private
from relfast.ops.closed_form import by_row
from relfast.ops.input_gradients import start_differentiating
from relfast.ops.norm_penalty import penalty_and_gradient
from relfast.ops.one_batch import OneBatch
from relfast.ops.tail import Tail

Critic = Callable[..., Logits]
Args = Sequence[Tensor | None]  # Each tensor has a row for each sample, as labels do.


class Traits(NamedTuple):
    """What a critic allows. The defaults are right for any critic."""

    # Whether reals and fakes may go through it as one batch, which is the fastest way. It must be piecewise
    # linear, give one logit for each sample, and treat each sample alone.
    one_batch: bool = False
    writes_input: bool = True


@torch.enable_grad()
def examine(critic: Critic, like: Tensor, args: Args = ()) -> Traits:
    """Calls the critic once or twice, on noise like this batch of two or more. This waits for the device."""
    start, stream = private.Moment.now(), torch.Generator().manual_seed(0)
    x = torch.empty_like(like).copy_(torch.randn(like.shape, generator=stream)).requires_grad_()
    given = x.clone()
    copied_by = given.grad_fn
    logits = arguments.check_penalised_output(critic(given, *args))
    if given.grad_fn is not copied_by:
        return Traits(one_batch=False, writes_input=True)
    if logits[0].numel() != len(x) or not Tail(logits, x, start, "one batch").takes_any_rows:
        return Traits(one_batch=False, writes_input=False)
    # The graph does not show statistics that were taken without a gradient, but the first logit does.
    others = x.detach().clone()
    others[1:].mul_(3).add_(1)
    (again,) = arguments.check_penalised_output(critic(others.requires_grad_(), *args))
    return Traits(one_batch=torch.equal(again.flatten()[0], logits[0].flatten()[0]), writes_input=False)


def _call_each(
    critic: Critic, batches: list[Tensor], args: Args, penalised: range, traits: Traits, one_pass: bool
) -> list[twice.Pass]:
    """Each batch goes through alone, so batch norm sees its own statistics."""
    passes = []
    for index, x in enumerate(batches):
        x.requires_grad_(index in penalised or (one_pass and index == FAKE))
        with twice.differentiable(x.device) if index in penalised else contextlib.nullcontext():
            output = critic(x.clone() if traits.writes_input else x, *args)
        passes.append(twice.Pass(x, arguments.flatten(output)))
    return passes


class CriticGradients(NamedTuple):
    parameters: tuple[Tensor, ...]  # Zeros for those that the critic did not use.
    fake: Tensor | None  # The gradient of the generator's loss at the fakes.
    penalty: Tensor | None  # Without its scale, but times `share`.
    norm: Tensor | None  # The input gradients' mean norm, times `share`.


class CriticPass:
    """The forward phase. `real` and `fake` are the logits, with a tensor for each scale or head.

    Args:
        real, fake: Batches of one shape. They are detached, and never changed.
        mix: ε for "gp", one for each sample.
        traits: What `examine` found.
        one_pass: Whether `gradients` will be asked for the gradient at the fakes.
    """

    @torch.enable_grad()
    def __init__(
        self,
        critic: Critic,
        real: Tensor,
        fake: Tensor,
        args: Args = (),
        *,
        penalty: str | None = None,
        mix: Tensor | None = None,
        traits: Traits = Traits(),  # noqa: B008
        one_pass: bool = False,
    ) -> None:
        self._start, self._differentiate = private.Moment.now(), start_differentiating()
        self._kind, self._size = penalty, len(real)
        self._penalised = PENALTIES[penalty].batches if penalty else range(FAKE, FAKE)
        batches = [real.detach(), fake.detach()]
        if penalty and MIXED in self._penalised:
            batches += penalties.penalised(batches[REAL], batches[FAKE], penalty, mix)
        self._call_each = partial(_call_each, critic, batches, args, self._penalised, traits, one_pass)
        self._whole: twice.Pass | None = None
        if traits.one_batch:
            x = torch.cat(batches).requires_grad_(bool(penalty) or one_pass)
            repeated = (a if a is None else a.repeat(len(batches), *[1] * (a.ndim - 1)) for a in args)
            self._whole = twice.Pass(x, arguments.flatten(critic(x, *repeated)))
            self.real, self.fake = ([part] for part in self._whole.logits[0].split(self._size)[:2])
        else:
            self._passes = self._call_each()
            self.real, self.fake = self._passes[REAL].logits, self._passes[FAKE].logits

    @torch.enable_grad()
    def gradients(
        self,
        parameters: Sequence[Tensor],
        of_logits: Sequence[Tensor],
        penalty_scale: Tensor,
        of_fake_logits: Sequence[Tensor] | None = None,
        share: float = 1.0,
    ) -> CriticGradients:
        """The backward phase, which uses up the pass.

        Args:
            parameters: Those that need a gradient.
            of_logits: For each scale, the loss's gradients at the real and at the fake logits, stacked. They
                hold any loss scale.
            penalty_scale: What multiplies the penalty: λ or γ/2, times any loss scale.
            of_fake_logits: For `one_pass`, the gradients of the generator's loss at the fake logits.
            share: These samples' share of the whole batch, over which the penalty is a mean.
        """
        if self._whole is None:
            return self._batch_by_batch(parameters, of_logits, penalty_scale, of_fake_logits, share)
        (logits,), w, n = self._whole.logits, of_logits[0].flatten(), self._size
        if not self._whole.x.requires_grad:
            found = torch.autograd.grad(logits, parameters, w.view_as(logits), materialize_grads=True)
            return CriticGradients(found, None, None, None)

        first, last = self._penalised.start * n, self._penalised.stop * n
        wanted = slice(min(first, n), max(last, 2 * n)) if of_fake_logits else slice(first, last)
        tail = Tail([logits], self._whole.x, self._start, "one batch")
        if not tail.takes_any_rows:  # A hook has been registered since, perhaps by another thread.
            self._passes = self._call_each()
            return self._batch_by_batch(parameters, of_logits, penalty_scale, of_fake_logits, share)
        with torch.no_grad():
            form = OneBatch(tail, logits, w, slice(first, last), wanted)
            g, at_fakes, v, penalty, norm = form.input_gradient, None, None, None, None
            if of_fake_logits:
                # The critic's own pass has given ∂C/∂x at the fakes, so the generator needs no pass of it.
                at_fakes = g[n - wanted.start :][:n]
                at_fakes = at_fakes * by_row(of_fake_logits[0], at_fakes).to(at_fakes.dtype)
            if self._penalised:
                (v,), penalty, norm = self._penalty(
                    [g[first - wanted.start : last - wanted.start]], penalty_scale, share
                )
            return CriticGradients(form.parameter_gradients(parameters, v), at_fakes, penalty, norm)

    def _batch_by_batch(
        self,
        parameters: Sequence[Tensor],
        of_logits: Sequence[Tensor],
        penalty_scale: Tensor,
        of_fake_logits: Sequence[Tensor] | None,
        share: float,
    ) -> CriticGradients:
        at_fakes, penalty, norm = None, None, None
        if of_fake_logits:
            (at_fakes,) = torch.autograd.grad(
                self._passes[FAKE].logits, self._passes[FAKE].x, of_fake_logits, retain_graph=True
            )
        logits, outputs, seeds = [each.logits for each in self._passes], list[Tensor](), list[Tensor]()
        if self._penalised:
            passes = [self._passes[index] for index in self._penalised]
            found = self._differentiate(passes, MIXED not in self._penalised, False)
            logits[self._penalised.start : self._penalised.stop] = found.logits
            outputs = found.gradients
            seeds, penalty, norm = self._penalty(outputs, penalty_scale, share)
        for side in (REAL, FAKE):
            outputs, seeds = [*outputs, *logits[side]], [*seeds, *(w[side] for w in of_logits)]
        gradients = torch.autograd.grad(outputs, parameters, seeds, materialize_grads=True)
        return CriticGradients(gradients, at_fakes, penalty, norm)

    def _penalty(
        self, gradients: list[Tensor], scale: Tensor, share: float
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """The scaled penalty's gradient at each of these input gradients, the penalty, and the mean norm."""
        # In one batch, the reals and the fakes of "r1r2" are one mean, where the penalty is the sum of two.
        factor, target = share * len(gradients[0]) / self._size, PENALTIES[str(self._kind)].target
        scale = _times(scale.to(torch.promote_types(gradients[0].dtype, torch.float32)), factor)
        terms, norms, v = zip(*(penalty_and_gradient(g, target, scale) for g in gradients), strict=True)
        norm = (norms[0] if len(norms) == 1 else torch.cat(norms)).mean()
        return list(v), _times(sum(terms[1:], terms[0]), factor), _times(norm, share)


def _times(value: Tensor, factor: float) -> Tensor:
    return value if factor == 1 else value * factor
