"""The processes that share a run: those that torchrun started, or this one alone."""

import atexit
import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from relfast.system import cards, hardware
from relfast.system.errors import UserError

_SET_UP_TIMEOUT = timedelta(days=1)  # One machine may have a large set to decode, and another not.
_muted = False


def _sum_(tensor: Tensor) -> Tensor:
    if not _muted:
        dist.all_reduce(tensor)
    return tensor


# As an op of its own, the sum can be compiled, and muted afterwards.
torch.library.define("relfast::sum_over_ranks", "(Tensor tensor) -> Tensor")
torch.library.impl("relfast::sum_over_ranks", "default", lambda tensor: _sum_(tensor.clone()))
torch.library.register_fake("relfast::sum_over_ranks", lambda tensor: torch.empty_like(tensor))


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Inside, sums over the ranks exchange nothing, so a rank that fails leaves no other waiting."""
    global _muted
    _muted = True
    try:
        yield
    finally:
        _muted = False


@dataclass(frozen=True)
class World:
    """Every rank must make the same calls."""

    rank: int = 0
    size: int = 1
    _group: Any = None
    _set_up: Any = None  # A second process group, with more patience.

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def part(self, count: int) -> slice:
        """This rank's share of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        return _sum_(tensor) if self.size > 1 else tensor

    def gathered(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """All ranks' logits, through operations that the compiler can trace."""
        if self.size == 1:
            return real, fake
        rows = (len(real) * self.rank, len(real) * (self.size - self.rank - 1))
        padded = F.pad(torch.stack([real, fake]), (0, 0) * (real.ndim - 1) + rows)
        return torch.ops.relfast.sum_over_ranks(padded).unbind()

    def most(self, *values: float) -> list[float]:
        """The largest of each over the ranks. It does not wait for the devices."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def any_problem(self, mine: str | None) -> str | None:
        """The problem of the first rank that has one, so that all take the same decision."""
        if self.size == 1:
            return mine
        problems: list[str | None] = [None] * self.size
        dist.all_gather_object(problems, mine, self._set_up)
        return next((f"{text} (on rank {rank})" for rank, text in enumerate(problems) if text), None)

    def from_first[T](self, work: Callable[[], T]) -> T:
        """What `work` gives, or the UserError that it raises, on the first rank."""
        if self.size == 1:
            return work()
        message: list[Any] = [None]
        try:
            message[0] = work() if self.is_first else None
        except UserError as error:
            message[0] = error
        dist.all_reduce(torch.zeros(1), group=self._set_up)  # All wait here, where the patience is.
        dist.broadcast_object_list(message, 0, self._set_up, torch.device("cpu"))
        if isinstance(message[0], UserError):
            raise message[0]
        return message[0]


ALONE = World()


def train_command(ranks: int) -> str:
    """What started this process, as far as it can tell."""
    if ranks == 1:
        return "relfast train"
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    others = " YOUR-OTHER-OPTIONS" if here < ranks else ""
    return f"torchrun --nproc-per-node {here}{others} -m relfast.train"


def _leave() -> None:
    gc.collect()  # A graph that has captured a collective must go before its group does.
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def _world(default_group: object) -> World:
    """The groups for the host's own messages. They last as long as the default group does."""
    group, set_up = dist.new_group(backend="gloo"), dist.new_group(timeout=_SET_UP_TIMEOUT, backend="gloo")
    return World(dist.get_rank(), dist.get_world_size(), group, set_up)


@contextlib.contextmanager
def join() -> Iterator[World]:
    """Only the first rank prints. The process group stays for later runs, and may be the caller's."""
    if not hardware.launched():
        yield ALONE
        return
    if not dist.is_initialized():
        # Each tensor goes by its device's backend. NCCL starts at its first use, so a CPU run never meets it.
        has_nccl = cards.usable() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        atexit.register(_leave)
    rank = dist.get_rank()
    try:
        world = _world(dist.group.WORLD)
        with contextlib.redirect_stdout(None) if rank else contextlib.nullcontext():
            yield world
        # torchrun would stop the first rank in its last save, if another left with a signal's status.
        world.from_first(lambda: None)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        atexit.unregister(_leave)
        raise UserError(f"rank {rank} has lost another rank. The same command continues the run") from None
