"""Printing that cannot end a run."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO


def printable(text: str, encoding: str = "utf-8") -> str:
    """A file's name may be in any script, or in no valid encoding."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def quoted(path: Path | str) -> str:
    """A path as a shell takes it."""
    if printable(str(path)) == str(path):
        return shlex.quote(str(path))
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(path)) + "'"


class _Forgiving:
    """A stream that drops its text once nobody reads it: a closed pipe or terminal, or a full disk."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _or_discarded(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Python flushes the stream again as it exits, and would fail the run for that.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def write(self, text: str) -> int:
        with self._or_discarded():
            self._stream.write(printable(text, getattr(self._stream, "encoding", None) or "utf-8"))
        return len(text)

    def flush(self) -> None:
        with self._or_discarded():
            self._stream.flush()


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Inside, no `print` fails."""
    streams: list[Any] = [stream and _Forgiving(stream) for stream in (sys.stdout, sys.stderr)]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        try:
            yield
        finally:
            for stream in filter(None, streams):
                stream.flush()
