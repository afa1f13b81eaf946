"""A run, as a caller in Python sees it."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torch import nn

from relfast.models.sampler import Sampler
from relfast.recipes.config import Config
from relfast.runs.checkpoints import Progress
from relfast.runs.folder import RunFolder
from relfast.runs.log import Line
from relfast.system.errors import UserError


class Run:
    """What `relfast.fit` returns. A callback is given the same object, as of its line's step.

    Attributes:
        config: Every setting, resolved.
        log: The lines of metrics.jsonl. Under torchrun, only the first rank has them.
        signal: The signal that stopped the run, if one did.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        progress: Progress,
        generator: Callable[[int], Sampler],
        critic: Callable[[], nn.Module],
    ) -> None:
        self.config, self.progress, self._folder, self.first_step = config, progress, folder, progress.step
        self._generator, self._critic = generator, critic
        self.log: list[Line] = []
        self.signal: int | None = None

    @classmethod
    def unstarted(cls, config: Config, folder: RunFolder | None) -> "Run":
        def missing(*_: object) -> NoReturn:
            raise UserError("a dry run has no networks")

        return cls(config, folder or RunFolder(Path("runs")), Progress(), missing, missing)

    @property
    def folder(self) -> Path:
        return self._folder.path

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def generator(self) -> Sampler:
        """The averaged generator, ready to draw."""
        return self._generator(self.step)

    @property
    def critic(self) -> nn.Module:
        """In float32. It is the caller's own module, if one was given."""
        return self._critic()

    def detach(self) -> None:
        """Keep the networks, and let the optimisers and the images go."""
        generator, critic = self.generator, self.critic
        self._generator, self._critic = lambda _: generator, lambda: critic

    def __repr__(self) -> str:
        return f"<relfast run at step {self.step:,} in {str(self.folder)!r}>"


Callback = Callable[[Line, Run], object]
