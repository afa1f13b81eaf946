"""The files that commands write where a user says. Each is signed in its metadata, so that a command can
tell its own earlier output from a file that it must not replace."""

import argparse
import itertools
import mmap
from collections.abc import Sequence
from pathlib import Path

from relfast.system.errors import UserError


def add_overwrite(section: "argparse._ActionsContainer") -> None:
    section.add_argument(
        "--overwrite", action="store_true", help="replace a file even if this command did not write it"
    )


def signature(command: str) -> str:
    return f"Written by relfast.{command}"


def _is_signed(path: Path, command: str) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.find(signature(command).encode()) >= 0


def check(out: Path, suffixes: Sequence[str], command: str, overwrite: bool) -> None:
    """Refuse, before any work, a name that this command may not write to."""
    if out.suffix.lower() not in suffixes:
        raise UserError(f"--out {out} must end in {', '.join(suffixes)}")
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file with --out")
    # An empty file, such as mktemp's, holds nothing to lose.
    if out.exists() and out.stat().st_size and not overwrite and not _is_signed(out, command):
        raise UserError(
            f"{out} exists, and `relfast {command}` did not write it. "
            "Choose another --out, or add --overwrite"
        )


def unused(path: Path) -> Path:
    """This name, or one with a number if a file has it."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], names) if not name.exists())


def unused_in_run(run: Path, name: str) -> Path:
    """`run` is a run's folder, or a file in it."""
    return unused((run if run.is_dir() else run.parent) / name)
