"""The last steps' losses and logits, kept on the device until the log asks."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from relfast import reference
from relfast.system.feed import Feed

LENGTH = 100


class History:
    """A step only stores its numbers. Statistics of them would cost it dozens of kernels."""

    def __init__(self, names: Sequence[str], batch_size: int, device: torch.device) -> None:
        self._names, self._zero = names, torch.zeros((), device=device)
        self.rows = torch.zeros(LENGTH, len(names) + 2 * batch_size, device=device)
        self._slots = Feed(lambda start, count: np.arange(start, start + count)[:, None] % LENGTH, device)

    def seek(self, step: int) -> None:
        self._slots.seek(step)

    def record(self, terms: Mapping[str, Tensor], real: Tensor, fake: Tensor) -> None:
        """A term that the step lacks is 0."""
        row = torch.cat([*(terms.get(name, self._zero)[None] for name in self._names), real, fake])
        self.rows.index_copy_(0, self._slots.next(), row.float()[None])

    def summary(self, done: int, steps: int) -> dict[str, float]:
        """Means over the last `steps` of the `done` steps, or as many of them as are kept."""
        rows = self.rows.cpu()[torch.arange(done - min(steps, done, LENGTH), done) % LENGTH].double()
        terms, logits = rows[:, : len(self._names)], rows[:, len(self._names) :]
        real, fake = logits.chunk(2, dim=1)
        # The logits' common level drifts, so each step's are centred before they are pooled.
        level = logits.mean(1, keepdim=True)
        values = dict(zip(self._names, terms.mean(0), strict=True))
        values |= reference.detector(real - level, fake - level)
        values |= {"logit_real": real.mean(), "logit_fake": fake.mean()}
        return {name: value.item() for name, value in values.items()}
