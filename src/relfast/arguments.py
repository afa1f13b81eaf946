"""The checks that the fused ops and the reference both make of their arguments."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from relfast.errors import UserError, unknown
from relfast.names import PENALTY_TARGETS, Function, Loss, NamedLoss

Logits = Tensor | Sequence[Tensor]
Pair = tuple[float, float]
Weight = float | Pair
Mean = Literal["overall", "detached", "position"] | Function

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_PAIRS = 2**28


def check_floats(name: str, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise UserError(f"{name} must be a tensor, not {type(values).__name__}")
    if values.dtype not in FLOATS:
        raise UserError(f"{name} must be floating point of 16 bits or more, not {values.dtype}")
    if values.numel() == 0:
        raise UserError(f"{name} are empty: the shape is {list(values.shape)}")


def check_gradients(gradients: Tensor) -> None:
    check_floats("gradients", gradients)
    if gradients.ndim == 0:
        raise UserError("gradients need a batch dimension")


def _shapes(real: Tensor, fake: Tensor) -> str:
    return f"real is {list(real.shape)} and fake is {list(fake.shape)}"


def _check_scale(real: Tensor, fake: Tensor, form: str, mean: Mean) -> None:
    check_floats("real logits", real)
    check_floats("fake logits", fake)
    if real.device != fake.device:
        raise UserError(f"real logits are on {real.device} and fake logits on {fake.device}")
    if form == "paired" and real.shape != fake.shape:
        raise UserError(f"a paired loss needs logits of one shape, but {_shapes(real, fake)}")
    if mean == "position" and real.shape[1:] != fake.shape[1:]:
        raise UserError(f"a mean for each position needs maps of one shape, but {_shapes(real, fake)}")
    if form == "allpairs" and real.numel() * fake.numel() > MAX_PAIRS:
        raise UserError(f"allpairs takes at most {MAX_PAIRS:,} pairs, but {_shapes(real, fake)}")


def scales(real: Logits, fake: Logits, loss: Loss, mean: Mean) -> list[tuple[Tensor, Tensor]]:
    """The checked real and fake logits of each of a critic's scales."""
    if not isinstance(real, list | tuple) or not isinstance(fake, list | tuple):
        pairs = [(real, fake)]
    elif len(real) == len(fake) > 0:
        pairs = list(zip(real, fake, strict=True))
    else:
        raise UserError(f"there are {len(real)} scales of real logits and {len(fake)} of fake ones")
    for r, f in pairs:
        _check_scale(r, f, loss.form, mean)  # type: ignore[arg-type]
    return pairs  # type: ignore[return-value]


def check_options(loss: Loss, weight: Weight, mean: Mean, labels: Pair | None) -> Pair:
    """Refuse options that this loss would ignore. Returns the weights of the real and fake terms."""
    if mean != "overall":
        if loss.form != "average":
            raise UserError(f"mean is for losses in the average form, and this one is {loss.form}")
        if isinstance(mean, str) and mean not in ("detached", "position"):
            raise unknown("mean", mean, ("overall", "detached", "position"))
    if labels is not None:
        labelled = isinstance(loss, NamedLoss) and loss.family in ("sgan", "lsgan")
        if not labelled or loss.form == "allpairs":
            raise UserError("labels are for the sgan and lsgan families, in plain, paired or average form")
    if isinstance(weight, Tensor):
        raise UserError("weight must be a number. To use a tensor, multiply the loss by it")
    if not isinstance(weight, tuple | list):
        return weight, weight
    if isinstance(loss, NamedLoss) and loss.form == "paired":
        raise UserError("a paired loss has one term, so its weight is one number")
    return weight[0], weight[1]


def check_images(real: Tensor, fake: Tensor | None, kind: str) -> None:
    if kind not in PENALTY_TARGETS:
        raise unknown("penalty", kind, PENALTY_TARGETS)
    check_floats("real samples", real)
    if kind == "r1":
        return
    if fake is None:
        raise UserError(f"the {kind!r} penalty needs fake samples as well as real ones")
    check_floats("fake samples", fake)
    if real.device != fake.device:
        raise UserError(f"real samples are on {real.device} and fake samples on {fake.device}")
    if kind == "gp" and real.shape != fake.shape:
        raise UserError(f"the 'gp' penalty needs batches of one shape, but {_shapes(real, fake)}")


def flatten(logits: object) -> list[Any]:
    """The scales of a critic's logits, which may be one tensor or nested lists and tuples of them."""
    if isinstance(logits, list | tuple):
        return [scale for part in logits for scale in flatten(part)]
    return [logits]


def check_critic_output(output: object) -> list[Tensor]:
    """The logits of each scale, from a critic that is to be penalised."""
    logits = flatten(output)
    for scale in logits or [output]:
        if not isinstance(scale, Tensor):
            raise UserError(
                "the critic must return its logits, as a tensor or a list with one for each scale, but its "
                f"output holds a {type(scale).__name__}. Wrap it to return the logits of every scale"
            )
        check_floats("the critic's logits", scale)
        if not scale.requires_grad:
            raise UserError("the critic's output has no gradient. Is it detached, or computed under no_grad?")
    return logits
