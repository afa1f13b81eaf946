"""What the commands share: flags, and errors as one line."""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from relfast import settings
from relfast.errors import UserError
from relfast.settings import Size


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(prog=f"python -m {module}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help")

    def add_settings(self, cls: Any) -> None:
        """A flag for each field. One that is not given is left out of the result."""

        def size(text: str) -> Size:  # argparse names this function in its errors.
            return Size.parse(text)

        for field in dataclasses.fields(cls):
            kind = settings.value_type(field)
            self.add_argument(
                settings.flag(field.name),
                type=size if kind is Size else kind,
                default=argparse.SUPPRESS,
                metavar="|".join(settings.choices(field)) or {int: "N", float: "X"}.get(kind),
                help=field.metadata["help"],
            )


def run(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except UserError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (MemoryError, torch.OutOfMemoryError):
        message = "out of memory. Lower --batch-size or --size, or use fewer images"
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(2)
