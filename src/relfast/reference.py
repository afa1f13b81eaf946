"""The losses and penalties in plain PyTorch. Numbers in brackets are the paper's equations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relfast import arguments, twice
from relfast.arguments import Logits, Mean, Pair, Weight
from relfast.errors import UserError
from relfast.names import PENALTY_TARGETS, CustomLoss, Function, Loss, NamedLoss, resolve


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

MEANS: dict[str, Function] = {
    "overall": lambda logits: logits.mean(),
    "detached": lambda logits: logits.detach().mean(),
    "position": lambda logits: logits.mean(0),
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


def widen(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _log_sigmoid(y: Tensor) -> Tensor:
    # The gradient of logsumexp is NaN where every term is −∞, so such terms take none.
    log = F.logsigmoid(y)
    return torch.where(log.isneginf(), log.detach(), log)


def relative(r: Tensor, f: Tensor, form: str, mean: Mean) -> tuple[Tensor, Tensor]:
    """Each batch of logits as the loss sees it."""
    r, f = widen(r), widen(f)
    if form == "plain":
        return r, f
    if form == "paired":  # (12)
        return r - f, f - r
    if form == "average":  # (19)
        centre = MEANS[mean] if isinstance(mean, str) else mean
        return r - centre(f), f - centre(r)
    # (16): the logit of the mean probability, over all pairs, that one sample beats the other.
    differences = r.reshape(-1, 1) - f.reshape(1, -1)
    wins, losses = _log_sigmoid(differences), _log_sigmoid(-differences)
    return wins.logsumexp(1) - losses.logsumexp(1), losses.logsumexp(0) - wins.logsumexp(0)


def objective(
    r: Tensor, f: Tensor, form: str, functions: Sequence[Function | None], weights: Pair, mean: Mean
) -> Tensor:
    terms = [
        function(y).mean() * weight if weight != 1 else function(y).mean()
        for y, function, weight in zip(relative(r, f, form, mean), functions, weights, strict=True)
        if function is not None
    ]
    return terms[0] + terms[1] if len(terms) == 2 else terms[0]


def average(losses: list[Tensor]) -> Tensor:
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean()


def discriminator_loss(
    real: Logits,
    fake: Logits,
    loss: str | CustomLoss = "rasgan",
    *,
    weight: Weight = 1.0,
    mean: Mean = "overall",
    labels: Pair | None = None,
) -> Tensor:
    """mean f1(real, relative to fake) + mean f2(fake, relative to real)."""
    spec = resolve(loss)
    weights = arguments.check_options(spec, weight, mean, labels)
    f1, f2 = _functions(spec, labels)
    # The named paired losses leave out the second term, which equals the first (14).
    functions = (f1, None) if isinstance(spec, NamedLoss) and spec.form == "paired" else (f1, f2)
    pairs = arguments.scales(real, fake, spec, mean)
    return average([objective(r, f, spec.form, functions, weights, mean) for r, f in pairs])


def generator_loss(
    real: Logits | None,
    fake: Logits,
    loss: str | CustomLoss = "rasgan",
    *,
    weight: Weight = 1.0,
    mean: Mean = "overall",
    labels: Pair | None = None,
    saturating: bool = False,
) -> Tensor:
    """The critic's loss with the sides swapped or, if saturating, with the sign changed."""
    spec = resolve(loss)
    if saturating:
        if real is None:
            raise UserError("a saturating loss needs the real logits")
        return -discriminator_loss(real, fake, loss, weight=weight, mean=mean, labels=labels)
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
    pairs = arguments.scales(fake if real is None else real, fake, spec, mean)
    return average([objective(r, f, spec.form, functions, weights, mean) for r, f in pairs])


def gradient_norm_penalty(gradients: Tensor, target: float = 1.0) -> Tensor:
    """mean (‖g‖ − target)², with the norm over a whole sample."""
    arguments.check_gradients(gradients)
    g = widen(gradients).reshape(len(gradients), -1)
    if target == 0:  # Squaring the norm would lose the second derivative at g = 0.
        return g.square().sum(1).mean()
    return (torch.linalg.vector_norm(g, dim=1) - target).square().mean()


def penalised(real: Tensor, fake: Tensor | None, kind: str, mix: Tensor | None = None) -> list[Tensor]:
    """The batches at which a penalty takes the critic's gradient. `mix` is ε, one for each sample."""
    arguments.check_images(real, fake, kind)
    if kind == "r1" or fake is None:
        return [real]
    if kind == "r1r2":
        return [real, fake]
    if mix is None:
        mix = torch.rand(len(real), device=real.device)
    mix = mix.reshape(-1, *[1] * (real.ndim - 1))
    return [(mix * real + (1 - mix) * fake).to(torch.promote_types(real.dtype, fake.dtype))]


def input_gradient(logits: list[Tensor], x: Tensor, create_graph: bool) -> Tensor:
    """The gradient of the sum of all logits."""
    with twice.differentiable(x.device):
        ones = [torch.ones_like(scale) for scale in logits]
        return torch.autograd.grad(logits, x, ones, create_graph=create_graph)[0]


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
    penalties = []
    for batch in penalised(real, fake, kind):
        x, output = twice.call(critic, batch, args, kwargs)
        g = input_gradient(arguments.check_critic_output(output), x, twice.wants_graph())
        penalties.append(gradient_norm_penalty(g, PENALTY_TARGETS[kind]))
    return sum(penalties[1:], penalties[0])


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
