"""Work on several threads, in bounded memory. Unlike processes, threads can be started from any program."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator

_SECONDS_BETWEEN_COUNTS = 0.1


class Allowance:
    """Bytes that threads share. One that needs more than there are waits until it is alone."""

    def __init__(self, total: int) -> None:
        self._total, self._taken, self._changed = total, 0, threading.Condition()

    @contextlib.contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + amount <= self._total)
            self._taken += amount
        try:
            yield
        finally:
            with self._changed:
                self._taken -= amount
                self._changed.notify_all()


def run_jobs(jobs: Iterator[Callable[[], None]], threads: int) -> Generator[int, None, None]:
    """Now and then, how many more are done. `jobs` is advanced by one thread at a time."""
    turn, stopped = threading.Lock(), threading.Event()
    done = [0] * threads
    errors: list[BaseException] = []

    def work(number: int) -> None:
        try:
            while not stopped.is_set():
                with turn:
                    job = next(jobs, None)
                if job is None:
                    return
                job()
                done[number] += 1
        except BaseException as error:
            errors.append(error)
            stopped.set()

    # Daemons, so that Ctrl-C does not wait for a large image.
    workers = [threading.Thread(target=work, args=(number,), daemon=True) for number in range(threads)]
    told = 0
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive():
                worker.join(_SECONDS_BETWEEN_COUNTS)
                total = sum(done)
                yield total - told
                told = total
    finally:
        stopped.set()
    if errors:
        raise errors[0]
