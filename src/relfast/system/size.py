"""An image's size, and the limits that the data and the networks share."""

from typing import NamedTuple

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
    def parse(cls, text: str) -> "Size":
        width, _, height = text.lower().partition("x")
        return cls(int(width), int(height or width))
