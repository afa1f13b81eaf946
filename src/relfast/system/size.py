"""An image's size, and the limits that the data and the networks share."""

from typing import NamedTuple

from relfast.system.errors import UserError

SMALLEST, LARGEST = 16, 1024
MOST_CLASSES = 10_000


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def batch(self) -> int:
        """How many images to handle at once, outside training."""
        return max(1, 2**17 // (self.width * self.height))

    @classmethod
    def parse(cls, value: object) -> "Size":
        """From 128, "128x96" or (128, 96)."""
        text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        width, _, height = text.lower().partition("x")
        try:
            return cls(int(width), int(height or width))
        except ValueError:
            raise UserError(f"--size must be like 128 or 128x96 (width by height), not {value!r}") from None
