"""The fused losses: one op for the value, and one for both gradients."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from relfast import reference
from relfast.losses import arguments
from relfast.losses.arguments import Logits, Mean, Pair, Weight
from relfast.losses.names import LOSSES, CustomLoss, Function, Loss, NamedLoss, resolve
from relfast.ops import extension
from relfast.ops.higher_order import differentiable_gradients

# The numbers that csrc/ knows them by.
FAMILIES = {"sgan": 0, "lsgan": 1, "hinge": 2, "wgan": 3}
FORMS = {"plain": 0, "paired": 1, "average": 2, "detached": 3}

Terms = tuple[int, int, float, float, float, float]  # Family, form, two targets and two weights.


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, terms: Terms) -> Tensor:
        value, saved = extension.loss(first, second, *terms)
        ctx.save_for_backward(saved, first, second)
        ctx.terms = terms
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, first, second = ctx.saved_tensors
        if torch.is_grad_enabled():
            inputs = (first, second)
            return *differentiable_gradients(lambda *x: _unfused(*x, terms=ctx.terms), inputs, upstream), None
        return *extension.loss_backward(upstream, saved, first, second, *ctx.terms), None


def _unfused(first: Tensor, second: Tensor, *, terms: Terms) -> Tensor:
    """The op through the reference, which has second derivatives."""
    family, form = list(FAMILIES)[terms[0]], list(FORMS)[terms[1]]
    f1 = reference.towards(family, terms[2])
    f2 = None if form == "paired" or not second.numel() else reference.towards(family, terms[3])
    mean: Mean = "detached" if form == "detached" else "overall"
    return reference.objective(
        first, second, "average" if form == "detached" else form, (f1, f2), terms[4:], mean
    )


def _has_kernel(loss: Loss) -> TypeGuard[NamedLoss]:
    return isinstance(loss, NamedLoss) and loss.family in FAMILIES and loss.form in FORMS


def _terms(loss: NamedLoss, form: str, weights: Pair, labels: Pair | None) -> Terms:
    if labels is None:
        labels = (1.0, 0.0) if loss.family == "sgan" or loss == ("lsgan", "plain") else (1.0, -1.0)
    return FAMILIES[loss.family], FORMS[form], labels[0], labels[1], weights[0], weights[1]


def _fused(
    first: Tensor, second: Tensor, loss: NamedLoss, weights: Pair, mean: Mean, labels: Pair | None
) -> Tensor:
    form: str = loss.form
    if mean == "detached":
        form = "detached"
    elif mean != "overall":
        first, second = reference.relative(first, second, form, mean)
        form = "plain"
    if first.dtype != second.dtype:
        dtype = torch.promote_types(first.dtype, second.dtype)
        first, second = first.to(dtype), second.to(dtype)
    terms = _terms(loss, form, weights, labels)
    if not extension.available(first.device.type):
        return _unfused(first, second, terms=terms)
    return _FusedLoss.apply(first.contiguous(), second.contiguous(), terms)


# On a small batch, reading the arguments is a tenth of a call, and the commonest calls skip it.
_USUAL: dict[object, Terms] = {
    name: _terms(loss, loss.form, (1.0, 1.0), None) for name, loss in LOSSES.items() if _has_kernel(loss)
}
# Below these sizes, PyTorch's two or three operations cost less than one autograd.Function.
_TRIVIAL_GENERATORS: dict[object, tuple[int, Function]] = {
    "sgan": (256, lambda f: reference.softplus(-f).mean()),
    **dict.fromkeys(["hinge", "wgan"], (65_536, lambda f: f.sum() * (-1 / f.numel()))),
}


def _is_usual(logits: Any, weight: Weight, mean: Mean, labels: Pair | None) -> TypeGuard[Tensor]:
    defaults = type(weight) is float and weight == 1 and mean == "overall" and labels is None
    return (
        defaults
        and type(logits) is Tensor
        and logits.dtype is torch.float32
        and logits.is_cpu
        and logits.numel() > 0
    )


def _is_twin(logits: Any, other: Tensor) -> TypeGuard[Tensor]:
    alike = (
        type(logits) is Tensor
        and logits.dtype is other.dtype
        and logits.is_cpu
        and logits.shape == other.shape
    )
    return alike and extension.available("cpu")


def discriminator_loss(
    real: Logits,
    fake: Logits,
    loss: str | CustomLoss = "rasgan",
    *,
    weight: Weight = 1.0,
    mean: Mean = "overall",
    labels: Pair | None = None,
    mask: Logits | None = None,
    sample_weights: Tensor | None = None,
    per_sample: bool = False,
) -> Tensor:
    """The critic's loss, in float32 or wider, from its logits before any sigmoid.

    Args:
        real, fake: Logits of any shape, or lists, perhaps nested, of one for each scale. Scales are averaged.
        loss: A name without a penalty, such as "rasgan", or a `CustomLoss`.
        weight: Multiplies the loss. A pair weighs the real and the fake term apart.
        mean: What the average form subtracts: "overall", "detached", "position", or a function of
            the other batch's logits, such as `relfast.mean_over_ranks`.
        labels: The real and fake labels of the sgan and lsgan families, such as (0.9, 0).
        mask: True for the logits that count: one for every scale, or a list. All means are over those alone.
        sample_weights: Multiplies each sample's terms.
        per_sample: Returns a value for each sample. Their mean is the loss.
    """
    if mask is not None or sample_weights is not None or per_sample:
        options: dict[str, Any] = {"mask": mask, "sample_weights": sample_weights, "per_sample": per_sample}
        return reference.discriminator_loss(
            real, fake, loss, weight=weight, mean=mean, labels=labels, **options
        )
    if loss in _USUAL and _is_usual(fake, weight, mean, labels) and _is_twin(real, fake):
        return _FusedLoss.apply(real.contiguous(), fake.contiguous(), _USUAL[loss])
    spec = resolve(loss)
    if not _has_kernel(spec):
        return reference.discriminator_loss(real, fake, loss, weight=weight, mean=mean, labels=labels)
    weights = arguments.check_options(spec, weight, mean, labels)
    pairs = arguments.scales(real, fake, spec, mean)
    return reference.average([_fused(r, f, spec, weights, mean, labels) for r, f in pairs])


def generator_loss(
    real: Logits | None,
    fake: Logits,
    loss: str | CustomLoss = "rasgan",
    *,
    weight: Weight = 1.0,
    mean: Mean = "overall",
    labels: Pair | None = None,
    mask: Logits | None = None,
    sample_weights: Tensor | None = None,
    per_sample: bool = False,
    saturating: bool = False,
) -> Tensor:
    """The generator's loss. The arguments are those of `discriminator_loss`.

    `real` may be None for a loss in the plain form. `saturating` gives minus the critic's loss.
    """
    if mask is not None or sample_weights is not None or per_sample:
        options: dict[str, Any] = {"mask": mask, "sample_weights": sample_weights, "per_sample": per_sample}
        return reference.generator_loss(
            real, fake, loss, weight=weight, mean=mean, labels=labels, saturating=saturating, **options
        )
    if loss in _USUAL and not saturating and _is_usual(fake, weight, mean, labels):
        if loss in _TRIVIAL_GENERATORS and fake.numel() < _TRIVIAL_GENERATORS[loss][0]:
            return _TRIVIAL_GENERATORS[loss][1](fake)
        if _USUAL[loss][1] != FORMS["plain"] and _is_twin(real, fake):
            return _FusedLoss.apply(fake.contiguous(), real.contiguous(), _USUAL[loss])
    spec = resolve(loss)
    if not _has_kernel(spec) or (real is None and (saturating or spec.form != "plain")):
        return reference.generator_loss(
            real, fake, loss, weight=weight, mean=mean, labels=labels, saturating=saturating
        )
    on_real, on_fake = arguments.check_options(spec, weight, mean, labels)
    pairs = arguments.scales(fake if real is None else real, fake, spec, mean)
    if saturating:
        losses = [_fused(r, f, spec, (-on_real, -on_fake), mean, labels) for r, f in pairs]
    elif spec.form == "plain":
        spec = NamedLoss("wgan", "plain") if spec.family == "hinge" else spec
        losses = [_fused(f, f.new_empty(0), spec, (on_fake, 0.0), mean, labels) for _, f in pairs]
    else:
        losses = [_fused(f, r, spec, (on_fake, on_real), mean, labels) for r, f in pairs]
    return reference.average(losses)
