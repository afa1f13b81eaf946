"""Values that change from step to step, for a step that may not ask the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_AHEAD = 256


class Feed:
    """Keeps the coming steps' rows on the device. `rows(start, count)` computes them on the host."""

    def __init__(self, rows: Callable[[int, int], np.ndarray], device: torch.device) -> None:
        self._rows = rows
        self._table = torch.from_numpy(rows(0, _AHEAD)).to(device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._start = self._expected = 0

    def seek(self, step: int) -> None:
        """Call this before each `next`, outside any graph. It rarely has to touch the device."""
        if step != self._expected or step == self._start + _AHEAD:
            self._table.copy_(torch.from_numpy(self._rows(step, _AHEAD)))
            self._cursor.zero_()
            self._start = step
        self._expected = step + 1

    def replace(self, rows: Callable[[int, int], np.ndarray]) -> None:
        """The table stays where it is, so a captured graph stays valid."""
        self._rows, self._expected = rows, -1

    def next(self) -> Tensor:
        row = self._table.index_select(0, self._cursor)[0]
        self._cursor.add_(1)
        return row
