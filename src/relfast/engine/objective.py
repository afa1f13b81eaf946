"""What each network minimises: a few named terms, which are logged under their names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from relfast.losses.arguments import widen
from relfast.losses.names import CustomLoss, resolve
from relfast.ops.losses import discriminator_loss, generator_loss
from relfast.system.errors import UserError

Terms = dict[str, Tensor]


def total(terms: Terms) -> Tensor:
    first, *others = terms.values()
    return sum(others, first)


def _evaluated(terms: Mapping[str, Callable[..., Tensor]], *inputs: Any) -> Terms:
    values = {name: term(*inputs) for name, term in terms.items()}
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.ndim:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UserError(
                f"the term {name!r} must return a tensor of one number, such as a mean, not {found}"
            )
    return values


@dataclass(frozen=True, kw_only=True)
class Objective:
    loss: str | CustomLoss = "rasgan"
    loss_weight: float = 1.0
    penalty: str | None = None  # Added to the critic's terms, with a weight that comes with each step.
    critic_terms: Mapping[str, Callable[[Any, Any], Tensor]] = field(default_factory=dict)  # Of the logits.
    generator_terms: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # Of its images.

    @property
    def names(self) -> list[str]:
        """Of everything that a step logs."""
        return ["loss_d", "loss_g", "penalty", "gradient_norm", *self.critic_terms, *self.generator_terms]

    @property
    def generator_needs_reals(self) -> bool:
        """A plain generator loss ignores the reals, which saves a pass of the critic."""
        loss = resolve(self.loss)
        return loss.form != "plain" or (isinstance(loss, CustomLoss) and loss.g1 is not None)

    def of_critic(self, real: list[Tensor], fake: list[Tensor]) -> Terms:
        """From the logits of each of the critic's heads."""
        logits: tuple[Any, Any] = (real[0], fake[0]) if len(real) == 1 else (real, fake)
        terms = {"loss_d": discriminator_loss(*logits, self.loss, weight=self.loss_weight)}
        return terms | _evaluated(self.critic_terms, *logits)

    def of_generator(self, real: list[Tensor], fake: list[Tensor]) -> Terms:
        reals = real if self.generator_needs_reals else None
        return {"loss_g": generator_loss(reals, fake, self.loss, weight=self.loss_weight)}

    def of_images(self, images: Tensor) -> Terms:
        """The rest of the generator's terms."""
        return _evaluated(self.generator_terms, widen(images)) if self.generator_terms else {}
