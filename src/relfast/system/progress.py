"""Shows how far a long piece of work has come: a bar on a terminal, and a line now and then anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

SECONDS_BETWEEN_LINES = 30


def counted[T](
    things: Iterable[T], total: int, what: str, length: Callable[[T], int] = lambda _: 1
) -> Iterator[T]:
    console, done, last_line = Console(stderr=True), 0, time.monotonic()
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
    )
    task, shown = bar.add_task(what, total=total), console.is_interactive and sys.stdout is not None
    with bar if shown else contextlib.nullcontext():
        for thing in things:
            yield thing
            done += length(thing)
            if time.monotonic() - last_line > (0.1 if shown else SECONDS_BETWEEN_LINES):
                last_line = time.monotonic()
                bar.update(task, completed=done, refresh=shown)
                if not shown and sys.stdout is not None:
                    print(f"{what}: {done:,} of {total:,}", file=sys.stderr, flush=True)
