"""The parts that a caller of `relfast.fit` brings in place of relfast's."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from relfast.losses.names import CustomLoss
from relfast.recipes.config import CUSTOM, Recipe
from relfast.system import fields, modules
from relfast.system.errors import UserError

# The settings that shape one of relfast's networks, or both.
_BUILT_IN = {
    ("generator",): ("generator_width", "generator_norm", "upsample"),
    ("critic",): ("critic_width", "critic_norm", "critic_bias"),
    ("generator", "critic"): ("arch", "activation", "power_iterations"),
}
_LOGGED = "step images metric score variety stopped penalty gradient_norm skipped_updates".split()  # noqa: SIM905
_LOGGED_ENDS, _LOGGED_STARTS = ("_seconds", "_bound", "_rate"), ("loss_", "logit_", "score_", "quick_")


def _digest(module: nn.Module) -> str:
    whole = hashlib.sha256()
    for tensor in modules.tensors(module).values():
        whole.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return whole.hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Own:
    generator: nn.Module | None = None
    critic: nn.Module | None = None
    features: nn.Module | None = None
    loss: CustomLoss | None = None
    critic_terms: Mapping[str, Callable[[Any, Any], Tensor]] = field(default_factory=dict)
    generator_terms: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for role in ("generator", "critic", "features"):
            module = getattr(self, role)
            if module is None:
                continue
            if not isinstance(module, nn.Module):
                raise UserError(f"{role} must be a torch.nn.Module, not a {type(module).__name__}")
            if any(map(nn.parameter.is_lazy, module.parameters())):
                raise UserError(f"{role} has lazy layers. Call it once, so that they get their weights")
            if role != "features" and not any(parameter.requires_grad for parameter in module.parameters()):
                raise UserError(f"the {role} has no parameter that requires a gradient, so it cannot learn")
        if self.features is not None and self.critic is None:
            raise UserError("features need a critic of your own, which takes them")
        if self.generator is not None and self.critic is not None:
            trained = {id(parameter) for parameter in self.critic.parameters() if parameter.requires_grad}
            if any(id(parameter) in trained for parameter in self.generator.parameters()):
                raise UserError(
                    "the generator and the critic share a parameter. Give each its own, or freeze it"
                )
        terms = [*self.critic_terms, *self.generator_terms]
        for name in terms:
            is_logged = name in _LOGGED or name.endswith(_LOGGED_ENDS) or name.startswith(_LOGGED_STARTS)
            if is_logged or terms.count(name) > 1:
                raise UserError(f"a term cannot be named {name!r}: the log has such a name already")

    @property
    def terms(self) -> str | None:
        return ", ".join([*self.critic_terms, *self.generator_terms]) or None

    def settings(self) -> dict[str, Any]:
        """What a run records of these parts."""
        return {
            "own_generator": "off" if self.generator is None else "on",
            "own_critic": "off" if self.critic is None else "on",
            "own_features": None if self.features is None else _digest(self.features),
            "own_terms": self.terms,
        }

    def check_settings(self, given: Mapping[str, Any]) -> None:
        """Refuse settings that these parts would leave without effect."""
        for roles, names in _BUILT_IN.items():
            unused = [name for name in names if name in given]
            if unused and all(getattr(self, role) is not None for role in roles):
                raise UserError(
                    f"{fields.flag(unused[0])} is for relfast's {roles[0]}, and you gave your own"
                )

    def check_loss(self, recipe: Recipe) -> None:
        if (recipe.base_loss == CUSTOM) != (self.loss is not None):
            raise UserError("--loss custom goes with its functions: give custom_loss=..., from Python")

    def check_networks(self, old: Recipe, run: object) -> None:
        """A file never holds code, so a run's own networks have to be brought again."""
        now = self.settings()
        for role in ("generator", "critic", "features"):
            before = getattr(old, f"own_{role}")
            if before == now[f"own_{role}"]:
                continue
            if before in ("off", None):
                raise UserError(f"{run} was trained without a {role}= of your own, so it cannot take one")
            raise UserError(f"{run} needs the {role} that it was trained with: call relfast.fit({role}=...)")


NOTHING = Own()
