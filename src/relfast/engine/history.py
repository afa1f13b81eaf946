"""The last steps' losses and logits, kept on the device until the log asks."""

import numpy as np
import torch
from torch import Tensor

from relfast import reference
from relfast.system.feed import Feed

LENGTH = 100
_LOSSES = ("loss_d", "loss_g", "penalty", "gradient_norm")


class History:
    """A step only stores its numbers. Statistics of them would cost it dozens of kernels."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self.rows = torch.zeros(LENGTH, len(_LOSSES) + 2 * batch_size, device=device)
        self._slots = Feed(lambda start, count: np.arange(start, start + count)[:, None] % LENGTH, device)

    def seek(self, step: int) -> None:
        self._slots.seek(step)

    def record(self, loss_d: Tensor, loss_g: Tensor, penalty: Tensor, real: Tensor, fake: Tensor) -> None:
        """`penalty` is the penalty and the mean norm of the gradient that it was taken on."""
        row = torch.cat([loss_d[None], loss_g[None], penalty, real, fake])
        self.rows.index_copy_(0, self._slots.next(), row.float()[None])

    def summary(self, done: int, steps: int) -> dict[str, float]:
        """Means over the last `steps` of the `done` steps, or as many of them as are kept."""
        rows = self.rows.cpu()[torch.arange(done - min(steps, done, LENGTH), done) % LENGTH].double()
        losses, logits = rows[:, : len(_LOSSES)], rows[:, len(_LOSSES) :]
        real, fake = logits.chunk(2, dim=1)
        # The logits' common level drifts, so each step's are centred before they are pooled.
        level = logits.mean(1, keepdim=True)
        values = dict(zip(_LOSSES, losses.mean(0), strict=True)) | reference.detector(
            real - level, fake - level
        )
        values |= {"logit_real": real.mean(), "logit_fake": fake.mean()}
        return {name: value.item() for name, value in values.items()}
