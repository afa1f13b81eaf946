"""The losses and penalties in plain PyTorch. Numbers in brackets are the paper's equations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relfast.losses import arguments, penalties, twice
from relfast.losses.arguments import Logits, Mean, Pair, Weight, widen
from relfast.losses.critic_update import Implementation
from relfast.losses.names import PENALTIES, CustomLoss, Function, Loss, NamedLoss, resolve
from relfast.losses.weighting import UNWEIGHTED, Weighting, for_scales
from relfast.system.errors import UserError

TPRLS_LIMIT = 0.04  # τ in StyleTTS 2.


def softplus(y: Tensor) -> Tensor:
    # torch's default threshold of 20 is coarser than float64.
    return F.softplus(y, threshold=40)


# f1 for the reals and f2 for the fakes.
FAMILIES: dict[str, tuple[Function, Function]] = {
    "sgan": (lambda y: softplus(-y), softplus),
    "lsgan": (lambda y: (y - 1) ** 2, lambda y: (y + 1) ** 2),
    "hinge": (lambda y: F.relu(1 - y), lambda y: F.relu(1 + y)),
    "wgan": (lambda y: -y, lambda y: y),
    # Nowozin et al., "f-GAN", 2016: minus the critic's loss estimates the divergence.
    "fgan-kl": (lambda y: -y, lambda y: torch.exp(y - 1)),
    "fgan-rkl": (lambda y: torch.exp(-y), lambda y: y - 1),
    "fgan-pearson": (lambda y: -y, lambda y: y**2 / 4 + y),
    "fgan-hellinger": (lambda y: torch.expm1(-y), torch.expm1),
    "fgan-tv": (lambda y: -torch.tanh(y) / 2, lambda y: torch.tanh(y) / 2),
}


def towards(family: str, label: float) -> Function:
    """A family's function for any label. Hinge and wgan know only 1 and -1."""
    if family == "lsgan":
        return lambda y: (y - label) ** 2
    if family == "sgan" and 0 != label != 1:
        return lambda y: label * softplus(-y) + (1 - label) * softplus(y)
    return FAMILIES[family][0 if label == 1 else 1]


def _functions(loss: Loss, labels: Pair | None) -> tuple[Function, Function]:
    if isinstance(loss, CustomLoss):
        return loss.f1, loss.f2
    if labels is not None:
        return towards(loss.family, labels[0]), towards(loss.family, labels[1])
    if loss == ("lsgan", "plain"):
        return FAMILIES["lsgan"][0], torch.square
    return FAMILIES[loss.family]


def _log_sigmoid(y: Tensor) -> Tensor:
    # The gradient of logsumexp is NaN where every term is −∞, so such terms take none.
    log = F.logsigmoid(y)
    return torch.where(log.isneginf(), log.detach(), log)


def _centre(logits: Tensor, mean: Mean, weighting: Weighting) -> Tensor:
    if not isinstance(mean, str):
        return mean(logits)
    return weighting.centre(
        logits.detach() if mean == "detached" else logits, 0 if mean == "position" else None
    )


def relative(
    r: Tensor, f: Tensor, form: str, mean: Mean, weighting: Weighting = UNWEIGHTED
) -> tuple[Tensor, Tensor]:
    """Each batch of logits as the loss sees it."""
    r, f = weighting.hide(widen(r)), weighting.hide(widen(f))
    if form == "plain":
        return r, f
    if form == "paired":  # (12)
        return r - f, f - r
    if form == "average":  # (19)
        return r - _centre(f, mean, weighting), f - _centre(r, mean, weighting)
    # (16): the logit of the mean probability, over all pairs, that one sample beats the other.
    differences = r.reshape(-1, 1) - f.reshape(1, -1)
    wins, losses = _log_sigmoid(differences), _log_sigmoid(-differences)
    of_reals, of_fakes = wins.logsumexp(1) - losses.logsumexp(1), losses.logsumexp(0) - wins.logsumexp(0)
    return of_reals.view(r.shape), of_fakes.view(f.shape)


def objective(
    r: Tensor,
    f: Tensor,
    form: str,
    functions: Sequence[Function | None],
    weights: Pair,
    mean: Mean,
    weighting: Weighting = UNWEIGHTED,
) -> Tensor:
    terms = [
        weighting.mean(function(y)) * weight if weight != 1 else weighting.mean(function(y))
        for y, function, weight in zip(relative(r, f, form, mean, weighting), functions, weights, strict=True)
        if function is not None
    ]
    return terms[0] + terms[1] if len(terms) == 2 else terms[0]


def _truncated_pointwise(winner: Tensor, loser: Tensor) -> Tensor:
    """TPRLS (Li et al., "StyleTTS 2", 2023): the mean square of the shortfalls from the median lead."""
    winner, loser = widen(winner), widen(loser)
    median = (winner - loser).median()
    short = ~(winner >= loser + median)  # A NaN counts, and so is not hidden.
    shortfalls = torch.where(short, winner - loser - median, 0)
    return (shortfalls.square().sum() / short.sum().clamp(min=1)).clamp(max=TPRLS_LIMIT)


def average(losses: list[Tensor]) -> Tensor:
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)


def _scales(
    real: Logits,
    fake: Logits,
    loss: Loss,
    mean: Mean,
    mask: Logits | None,
    weights: Tensor | None,
    per_sample: bool,
) -> list[tuple[Tensor, Tensor, Weighting]]:
    pairs = arguments.scales(real, fake, loss, mean)
    weightings = for_scales(pairs, *twice.savable((mask, weights)), per_sample)  # type: ignore[call-arg]
    if loss.form == "median" and weightings[0] is not UNWEIGHTED:
        raise UserError(
            "tprls has no term for each sample, so it takes no mask, sample_weights or per_sample"
        )
    if mask is not None and (loss.form == "allpairs" or not isinstance(mean, str)):
        raise UserError("a mask works neither with allpairs nor with a function as the mean")
    return [(r, f, weighting) for (r, f), weighting in zip(pairs, weightings, strict=True)]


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
    """mean f1(real, relative to fake) + mean f2(fake, relative to real)."""
    spec = resolve(loss)
    weights = arguments.check_options(spec, weight, mean, labels)
    f1, f2 = _functions(spec, labels)
    # The named paired losses leave out the second term, which equals the first (14).
    functions = (f1, None) if isinstance(spec, NamedLoss) and spec.form == "paired" else (f1, f2)
    scales = _scales(real, fake, spec, mean, mask, sample_weights, per_sample)
    if spec.form == "median":
        return average([_truncated_pointwise(r, f) * weights[0] for r, f, _ in scales])
    return average([objective(r, f, spec.form, functions, weights, mean, each) for r, f, each in scales])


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
    """The critic's loss with the sides swapped or, if saturating, with the sign changed."""
    spec = resolve(loss)
    if saturating:
        if real is None:
            raise UserError("a saturating loss needs the real logits")
        options: dict[str, Any] = {"mask": mask, "sample_weights": sample_weights, "per_sample": per_sample}
        return -discriminator_loss(real, fake, loss, weight=weight, mean=mean, labels=labels, **options)
    weights = arguments.check_options(spec, weight, mean, labels)
    f1, f2 = _functions(spec, labels)
    functions: tuple[Function | None, Function | None]
    if isinstance(spec, CustomLoss) and (spec.g1 or spec.g2):
        functions = spec.g1, spec.g2
    elif spec == ("hinge", "plain"):
        functions = None, torch.neg
    elif spec.form == "plain" or (isinstance(spec, NamedLoss) and spec.form == "paired"):
        functions = None, f1
    else:
        functions = f2, f1
    if real is None and (spec.form != "plain" or functions[0]):
        raise UserError("this generator loss needs the real logits")
    scales = _scales(fake if real is None else real, fake, spec, mean, mask, sample_weights, per_sample)
    if spec.form == "median":
        return average([_truncated_pointwise(f, r) * weights[0] for r, f, _ in scales])
    return average([objective(r, f, spec.form, functions, weights, mean, each) for r, f, each in scales])


def gradient_norm_penalty(gradients: Tensor, target: float = 1.0, *, per_sample: bool = False) -> Tensor:
    """mean (‖g‖ − target)², with the norm over a whole sample."""
    arguments.check_gradients(gradients)
    g = widen(gradients).reshape(len(gradients), -1)
    # Squaring the norm would lose the second derivative at g = 0.
    values = g.square().sum(1) if target == 0 else (torch.linalg.vector_norm(g, dim=1) - target).square()
    return values if per_sample else values.mean()


def gradient_penalty(
    critic: Callable[..., Logits],
    real: Tensor,
    fake: Tensor | None = None,
    kind: str = "gp",
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Tensor:
    """The usual recipe: differentiate the critic's backward pass."""
    terms = []
    for batch in penalties.penalised(real, fake, kind):
        x, output = twice.call(critic, batch, args, kwargs)
        found = twice.by_autograd(
            [twice.Pass(x, arguments.check_penalised_output(output))], twice.wants_graph()
        )
        terms.append(gradient_norm_penalty(found.gradients[0], PENALTIES[kind].target))
    return sum(terms[1:], terms[0])


def _by_autograd(passes: Sequence[twice.Pass], has_loss: bool, exposed: bool) -> twice.InputGradients:
    return twice.by_autograd(passes, create_graph=True)


critic_loss = Implementation(discriminator_loss, gradient_norm_penalty, lambda: _by_autograd).critic_loss


def detector(real: Tensor, fake: Tensor) -> dict[str, Tensor]:
    """The critic read as a detector of fakes, with the lower bounds on two divergences that it gives."""
    r, f = widen(real), widen(fake)
    logit_real, logit_fake = r.mean(), f.mean()
    # A relativistic critic's logits have no fixed zero.
    middle = (logit_real + logit_fake) / 2
    r, f = r - middle, f - middle
    true_positive, true_negative = (r > 0).to(r.dtype).mean(), (f <= 0).to(f.dtype).mean()
    return {
        "logit_real": logit_real,
        "logit_fake": logit_fake,
        "true_positive_rate": true_positive,
        "true_negative_rate": true_negative,
        "js_bound": (math.log(4) - discriminator_loss(r, f, "sgan")) / 2,
        "tv_bound": true_positive + true_negative - 1,
    }
