"""Which of an array's values are black and white, and what its last channel is."""

from typing import NamedTuple

import numpy as np

from relfast.data.source import WHITE_16, white_above
from relfast.system.errors import UserError

_ROUNDING = 1e-3


class Span(NamedTuple):
    """The least and the greatest of some values."""

    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Span":
        return cls(float(values.min()), float(values.max()))


class Levels(NamedTuple):
    black: float
    white: float
    clear: float
    opaque: float

    def eight_bit(self, values: np.ndarray) -> np.ndarray:
        """Of values with their channels last."""
        if values.dtype == np.uint8 and self.white == self.opaque == 255:
            return np.ascontiguousarray(values)
        levels = (values.astype(np.float32) - self.black) * (255 / (self.white - self.black))
        if has_alpha(values):
            levels[..., -1] = (values[..., -1].astype(np.float32) - self.clear) * (
                255 / (self.opaque - self.clear)
            )
        return np.ascontiguousarray(levels.round().clip(0, 255).astype(np.uint8))

    def notes(self) -> list[str]:
        if self.white <= 255:
            return []
        bits = int(self.white).bit_length()
        return [f"the values are read as {bits}-bit: none is above {self.white:,}, which is taken as white"]


def has_alpha(values: np.ndarray) -> bool:
    return values.shape[-1] in (2, 4)


def alpha_note(channels: int) -> str:
    return (
        f"the last of the {channels} channels is taken as transparency, and laid on white "
        "unless --channels is 4. If it is depth or another measurement, save the images without it"
    )


def spans(values: np.ndarray) -> tuple[Span, Span | None]:
    """Of the colour channels, and of the alpha channel."""
    if has_alpha(values):
        return Span.of(values[..., :-1]), Span.of(values[..., -1])
    return Span.of(values), None


def _black_and_white(span: Span, dtype: np.dtype, name: str) -> tuple[int, int]:
    low, high = span
    if not np.isfinite(span).all():
        raise UserError(f"{name} holds NaN or infinity")
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 0, 1
    floats = dtype.kind == "f"
    # A little below 0, or a little above 1, is more likely a resize's overshoot than another range.
    if floats and -1 - _ROUNDING <= low < -0.25 and high <= 1 + _ROUNDING:
        return -1, 1
    if low >= 0 and high <= 255 and (high > 32 or not floats):
        return 0, 255
    if low >= 0 and high <= WHITE_16 and not floats:
        return 0, white_above(high)
    raise UserError(
        f"{name} holds values from {low:g} to {high:g}, so black and white are unclear. "
        "Save it as uint8, or as floats in [0, 1] or [-1, 1]"
    )


def from_spans(colour: Span, alpha: Span | None, dtype: np.dtype, name: str) -> Levels:
    black, white = _black_and_white(colour, dtype, name)
    if alpha is None or (black <= alpha.low and 1 + _ROUNDING < alpha.high <= white):
        return Levels(black, white, black, white)
    # A mask of 0 and 1 often comes with colours to 255, and one to 65,535 with 12-bit colours.
    return Levels(black, white, *_black_and_white(alpha, dtype, f"the last channel of {name}"))


def of_array(values: np.ndarray, name: str, reads_tones: bool) -> Levels:
    if values.dtype.kind not in "buif":
        raise UserError(f"{name} holds {values.dtype}, not numbers")
    if values.dtype == np.uint8 and values[0].max() > 1 and not (reads_tones and has_alpha(values)):
        return Levels(0, 255, 0, 255)  # Without reading the rest.
    if reads_tones:
        return from_spans(*spans(values), values.dtype, name)
    black, white = _black_and_white(Span.of(values), values.dtype, name)
    white = white if white <= 255 else WHITE_16
    return Levels(black, white, black, white)
