"""What a loss's name means: a family of scalar functions, in a form, perhaps with a penalty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from relfast.errors import UserError, unknown

Form = Literal["plain", "paired", "average", "allpairs"]
Function = Callable[[Tensor], Tensor]

# The norm that each penalty pulls the critic's input gradient towards.
PENALTY_TARGETS = {"gp": 1.0, "r1": 0.0, "r1r2": 0.0}


class NamedLoss(NamedTuple):
    family: str
    form: Form


@dataclass(frozen=True)
class CustomLoss:
    """Your own elementwise functions, named as in the paper.

    The critic applies f1 to the reals and f2 to the fakes, and the generator g1 and g2. Without g1
    and g2, the generator's loss is the non-saturating one.
    """

    form: Literal["plain", "paired", "average"]
    f1: Function
    f2: Function
    g1: Function | None = None
    g2: Function | None = None

    def __post_init__(self) -> None:
        if self.form not in get_args(Form)[:3]:
            raise unknown("form", self.form, get_args(Form)[:3])


Loss = NamedLoss | CustomLoss

LOSSES = {
    "sgan": NamedLoss("sgan", "plain"),
    "rsgan": NamedLoss("sgan", "paired"),
    "rasgan": NamedLoss("sgan", "average"),
    "lsgan": NamedLoss("lsgan", "plain"),
    "rlsgan": NamedLoss("lsgan", "paired"),
    "ralsgan": NamedLoss("lsgan", "average"),
    "hinge": NamedLoss("hinge", "plain"),
    "rhinge": NamedLoss("hinge", "paired"),
    "rahinge": NamedLoss("hinge", "average"),
    "wgan": NamedLoss("wgan", "plain"),
    "allpairs": NamedLoss("sgan", "allpairs"),
    **{f"fgan-{f}": NamedLoss(f"fgan-{f}", "plain") for f in ("kl", "rkl", "pearson", "hellinger", "tv")},
}
FULL_NAMES = [*LOSSES, *(f"{name}-{penalty}" for name in LOSSES for penalty in PENALTY_TARGETS)]


def split_penalty(name: str) -> tuple[str, str | None]:
    """'RaHingeGAN-GP' gives ('rahinge', 'gp')."""
    name = name.lower().replace("hingegan", "hinge")
    base, _, suffix = name.rpartition("-")
    return (base, suffix) if suffix in PENALTY_TARGETS else (name, None)


def unknown_loss(name: str) -> UserError:
    return unknown("loss", name, FULL_NAMES if "-" in name.replace("_", "-") else LOSSES)


def resolve(loss: str | CustomLoss) -> Loss:
    """The loss that an op was asked for."""
    if isinstance(loss, CustomLoss):
        return loss
    if loss in LOSSES:
        return LOSSES[loss]
    base, penalty = split_penalty(loss)
    if base not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    if penalty:
        raise UserError(
            f"{loss!r} includes a penalty, which needs the critic and not just its logits. "
            f"Pass {base!r} here, and add relfast.gradient_penalty(critic, real, fake, kind={penalty!r})."
        )
    return LOSSES[base]
