"""Counts the operations that one uncompiled step dispatches. On a GPU, each is at least one kernel.

It takes relfast.train's flags.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import stock
from benchmarks.flags import planned
from benchmarks.report import markdown
from benchmarks.stock_defaults import StockDefaults
from relfast.cli import command
from relfast.engine import accelerate
from relfast.system import hardware

_NO_KERNEL = (
    "empty",
    "empty_like",
    "new_empty",
    "empty_strided",
    "_unsafe_view",
    "_local_scalar_dense",
    "promote_types",
)


class _Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if not (op.is_view or name in _NO_KERNEL or op.namespace == "profiler"):
            self.counts[name] += 1
        return op(*args, **(kwargs or {}))


def operations(step: Callable[[], None]) -> Counter[str]:
    step()  # The first step also makes the optimiser's state.
    with _Count() as mode:
        step()
    return mode.counts


def main() -> None:
    parser = command.Parser("benchmarks.operations", __doc__)
    _, flags = parser.parse_known_args()
    run, cpu = planned("--precision=bf16", *flags, "--device=cpu", "--metric=none"), torch.device("cpu")
    with mock.patch.object(hardware, "has_bfloat16", return_value=True):  # Emulating it would add casts.
        ours, numbers = accelerate.runner(run.step()), itertools.count()
    is_default = run.config.preset in ("fast", "photos")
    tuned = StockDefaults(run, False) if is_default else stock.tuned(run.config, run.images.all(), cpu, False)
    counts = {
        "relfast": operations(lambda: ours(next(numbers))),
        "tuned stock": operations(tuned),
    }
    names = sorted(set().union(*counts.values()), key=lambda name: (-counts["relfast"][name], name))
    rows = [[name, *(str(count[name]) for count in counts.values())] for name in names]
    print(
        markdown(["operation", *counts], [*rows, ["all", *(str(count.total()) for count in counts.values())]])
    )


if __name__ == "__main__":
    command.run(main)
