"""What a loss's name means: a family of scalar functions, in a form, perhaps with a penalty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from relfast.system.errors import UserError, unknown

Form = Literal["plain", "paired", "average", "allpairs", "median"]
Function = Callable[[Tensor], Tensor]

REAL, FAKE, MIXED = range(
    3
)  # The batches of a critic's update. A mixed sample lies between a real and a fake.
PENALTY_AT = {REAL: "r1", FAKE: "r2", MIXED: "gp"}


class Penalty(NamedTuple):
    batches: range  # Where the critic's input gradient is taken.
    target: float  # The norm that it is pulled towards.
    factor: float  # What multiplies the penalty's weight: the papers write λ, and γ/2.


PENALTIES = {
    "gp": Penalty(range(MIXED, MIXED + 1), 1.0, 1.0),
    "r1": Penalty(range(REAL, REAL + 1), 0.0, 0.5),
    "r2": Penalty(range(FAKE, FAKE + 1), 0.0, 0.5),
    "r1r2": Penalty(range(REAL, FAKE + 1), 0.0, 0.5),
}


def critic_passes(penalty: str | None) -> int:
    """The passes of the critic in a closed-form update: three for each batch, and one for each tangent."""
    penalised = PENALTIES[penalty].batches if penalty else range(0)
    return 3 * (3 if MIXED in penalised else 2) + len(penalised)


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
# For the ops alone: this term is added to another loss, as it does not tell reals from fakes by itself.
ADDED_LOSSES = {"tprls": NamedLoss("lsgan", "median")}
FULL_NAMES = [*LOSSES, *(f"{name}-{penalty}" for name in LOSSES for penalty in PENALTIES)]


def split_penalty(name: str) -> tuple[str, str | None]:
    """'RaHingeGAN-GP' gives ('rahinge', 'gp')."""
    name = name.lower().replace("hingegan", "hinge")
    base, _, suffix = name.rpartition("-")
    return (base, suffix) if suffix in PENALTIES else (name, None)


def unknown_loss(name: str) -> UserError:
    """For the trainer."""
    if split_penalty(name)[0] in ADDED_LOSSES:
        return UserError(f"{name!r} is a term to add to another loss, and cannot train alone. Try 'ralsgan'")
    return unknown("loss", name, FULL_NAMES if "-" in name.replace("_", "-") else LOSSES)


def resolve(loss: str | CustomLoss) -> Loss:
    """The loss that an op was asked for."""
    if isinstance(loss, CustomLoss):
        return loss
    if loss in LOSSES:
        return LOSSES[loss]
    base, penalty = split_penalty(loss)
    known = LOSSES | ADDED_LOSSES
    if base not in known:
        raise unknown("loss", loss, known)
    if penalty:
        raise UserError(
            f"{loss!r} includes a penalty, which needs the critic and not just its logits. "
            f"Use relfast.critic_loss(critic, real, fake, {loss!r}), or pass {base!r} here and add "
            f"relfast.gradient_penalty(critic, real, fake, kind={penalty!r})."
        )
    return known[base]
