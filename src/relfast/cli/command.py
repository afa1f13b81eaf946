"""What the commands share: flags, and errors as one line."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from relfast.system import console, fields
from relfast.system.errors import UserError
from relfast.system.size import Size


def size(text: str) -> Size:  # argparse names this function in its errors.
    return Size.parse(text)


def path(text: str) -> Path:
    """A shell leaves the ~ in `--out=~/x` as it is."""
    return Path(os.path.expanduser(text))


def note(text: str) -> None:
    """Beside a command's result, which a script may be reading."""
    print(text, file=sys.stderr)


def _options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind, choices = fields.value_type(field), fields.choices(field)
    return {
        "type": size if kind is Size else kind,
        "default": argparse.SUPPRESS,
        "metavar": "|".join(choices) or {int: "N", float: "X"}.get(kind),
        "help": field.metadata["help"],
        **({"nargs": "?", "const": "on"} if "on" in choices else {}),
    }


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(prog=f"python -m {module}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help")

    def add_settings(self, cls: Any) -> None:
        """A flag for each field. One that is not given is left out of the result."""
        for group in fields.groups(cls):
            section = self.add_argument_group(group.__doc__)
            for field in dataclasses.fields(group):
                if field.metadata["help"] is not None:
                    section.add_argument(fields.flag(field.name), **_options(field))


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def run(main: Callable[[], int | None], to_save_memory: str = "Use fewer or smaller images") -> NoReturn:
    try:
        with console.forgiving():
            sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except UserError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        message = f"out of memory. {to_save_memory}"
    with console.forgiving():
        note("error: " + " ".join(message.splitlines()))
    sys.exit(2)
