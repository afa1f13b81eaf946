"""The checks that the fused ops and the reference both make of their arguments."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from relfast.losses.names import FAKE, MIXED, PENALTIES, CustomLoss, Function, Loss, NamedLoss, split_penalty
from relfast.system.errors import UserError, unknown

Logits = Tensor | Sequence["Logits"]
Pair = tuple[float, float]
Weight = float | Pair
Mean = Literal["overall", "detached", "position"] | Function

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_PAIRS = 2**28


def widen(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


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
    if form in ("paired", "median") and real.shape != fake.shape:
        raise UserError(f"a paired loss needs logits of one shape, but {_shapes(real, fake)}")
    if mean == "position" and real.shape[1:] != fake.shape[1:]:
        raise UserError(f"a mean for each position needs maps of one shape, but {_shapes(real, fake)}")
    if form == "allpairs" and real.numel() * fake.numel() > MAX_PAIRS:
        raise UserError(f"allpairs takes at most {MAX_PAIRS:,} pairs, but {_shapes(real, fake)}")


def flatten(logits: object) -> list[Any]:
    """The scales of a critic's logits, which may be one tensor or nested lists and tuples of them."""
    if isinstance(logits, list | tuple):
        return [scale for part in logits for scale in flatten(part)]
    return [logits]


def nested(scales: Iterator[Tensor], like: Any) -> Any:
    """The inverse of `flatten`."""
    if not isinstance(like, list | tuple):
        return next(scales)
    parts = [nested(scales, part) for part in like]
    return like._make(parts) if hasattr(like, "_make") else type(like)(parts)


def pairs(real: Logits, fake: Logits) -> list[tuple[Tensor, Tensor]]:
    """The real and fake logits of each of a critic's scales."""
    reals, fakes = flatten(real), flatten(fake)
    if not len(reals) == len(fakes) > 0:
        raise UserError(f"there are {len(reals)} scales of real logits and {len(fakes)} of fake ones")
    return list(zip(reals, fakes, strict=True))


def scales(real: Logits, fake: Logits, loss: Loss, mean: Mean) -> list[tuple[Tensor, Tensor]]:
    """The same, checked."""
    found = pairs(real, fake)
    for r, f in found:
        _check_scale(r, f, loss.form, mean)
    return found


def check_options(loss: Loss, weight: Weight, mean: Mean, labels: Pair | None) -> Pair:
    """Refuse options that this loss would ignore. Returns the weights of the real and fake terms."""
    if mean != "overall":
        if loss.form != "average":
            raise UserError(f"mean is for losses in the average form, and this one is {loss.form}")
        if isinstance(mean, str) and mean not in ("detached", "position"):
            raise unknown("mean", mean, ("overall", "detached", "position"))
    if labels is not None:
        labelled = isinstance(loss, NamedLoss) and loss.family in ("sgan", "lsgan")
        if not labelled or loss.form in ("allpairs", "median"):
            raise UserError("labels are for the sgan and lsgan families, in plain, paired or average form")
    if isinstance(weight, Tensor):
        raise UserError("weight must be a number. To use a tensor, multiply the loss by it")
    if not isinstance(weight, tuple | list):
        return weight, weight
    if isinstance(loss, NamedLoss) and loss.form in ("paired", "median"):
        raise UserError("a paired loss has one term, so its weight is one number")
    return weight[0], weight[1]


def check_images(real: Tensor, fake: Tensor | None, kind: str) -> None:
    if kind not in PENALTIES:
        raise unknown("penalty", kind, PENALTIES)
    check_floats("real samples", real)
    if PENALTIES[kind].batches[-1] < FAKE:
        return
    if fake is None:
        raise UserError(f"the {kind!r} penalty needs fake samples as well as real ones")
    check_floats("fake samples", fake)
    if real.device != fake.device:
        raise UserError(f"real samples are on {real.device} and fake samples on {fake.device}")
    if MIXED in PENALTIES[kind].batches and real.shape != fake.shape:
        raise UserError(f"the {kind!r} penalty needs batches of one shape, but {_shapes(real, fake)}")


def check_loss_and_penalty(
    loss: str | CustomLoss, penalty: str | None
) -> tuple[str | CustomLoss, str | None]:
    """The loss without its penalty, and the kind of penalty."""
    if isinstance(loss, CustomLoss):
        return loss, penalty
    if not isinstance(loss, str):
        raise UserError(
            f"loss must be a name, such as 'rsgan-r1r2', or a CustomLoss, not {type(loss).__name__}"
        )
    base, suffix = split_penalty(loss)
    if suffix and penalty:
        raise UserError(f"{loss!r} names its penalty already, so leave out penalty={penalty!r}")
    return base, suffix or penalty


def check_penalty_options(
    real: Tensor,
    fake: Tensor,
    kind: str | None,
    weight: float | Tensor,
    share: float,
    noise_scale: float | None,
) -> None:
    for name, samples in (("real", real), ("fake", fake)):
        if not isinstance(samples, Tensor) or not samples.ndim:
            raise UserError(f"{name} samples must be a tensor with a batch dimension")
    if kind is not None:
        check_images(real, fake, kind)
    if weight.ndim if isinstance(weight, Tensor) else not 0 <= weight < math.inf:
        raise UserError(f"penalty_weight must be one number, 0 or more, not {weight}")
    if not 0 < share <= 1:
        raise UserError(f"penalty_share must be above 0 and at most 1, not {share}")
    if noise_scale is not None and not 0 < noise_scale < math.inf:
        raise UserError(f"noise_scale must be above 0, not {noise_scale}. Leave it out for the exact penalty")
    if noise_scale and kind and PENALTIES[kind].target:
        raise UserError(f"noise_scale estimates 'r1', 'r2' and 'r1r2'. {kind!r} has no such estimate")


def check_critic_output(output: object, advice: str, penalised: bool = True) -> list[Tensor]:
    """The logits of each scale."""
    logits = flatten(output)
    for scale in logits or [output]:
        if not isinstance(scale, Tensor):
            raise UserError(
                "the critic's logits must be a tensor, or a list with one for each scale, "
                f"but its output holds a {type(scale).__name__}. {advice}"
            )
        check_floats("the critic's logits", scale)
        if penalised and not scale.requires_grad:
            raise UserError("the critic's output has no gradient. Is it detached, or computed under no_grad?")
    return logits


def check_penalised_output(output: object) -> list[Tensor]:
    """For `gradient_penalty`."""
    return check_critic_output(output, "Wrap it to return the logits of every scale")
