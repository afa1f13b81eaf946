"""What the commands share: flags, and errors as one line."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from relfast.system import console, fields
from relfast.system.errors import UserError
from relfast.system.size import Size


def path(text: str) -> Path:
    """A shell leaves the ~ in `--out=~/x` as it is."""
    return Path(os.path.expanduser(text))


def note(text: str) -> None:
    """Beside a command's result, which a script may be reading."""
    print(text, file=sys.stderr)


class StoreSize(argparse.Action):
    """As a `type`, `Size.parse` would have its message replaced by argparse's."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, Size.parse(values))


def add_setting(
    section: "argparse._ActionsContainer", field: dataclasses.Field[Any], default: object
) -> None:
    """A flag that is not given is left out of the result."""
    kind, choices, text = fields.value_type(field), fields.choices(field), field.metadata["help"]
    options: dict[str, Any] = {"action": StoreSize} if kind is Size else {"type": kind}
    if "on" in choices:
        options |= {"nargs": "?", "const": "on"}
    section.add_argument(
        fields.flag(field.name),
        default=argparse.SUPPRESS,
        metavar="|".join(choices) or {int: "N", float: "X"}.get(kind),
        help=text if "default" in text else f"{text}; default: {default}",
        **options,
    )


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None, usage: str | None = None) -> None:
        name = module.replace(".", " ") if module.startswith("relfast.") else f"python -m {module}"
        super().__init__(name, usage and f"%(prog)s {usage}", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help")

    def add_settings(self, cls: Any, defaults: Mapping[str, str] | None = None) -> None:
        """A flag for each field, or for each whose default is given in words."""
        for group in fields.groups(cls):
            section = self.add_argument_group(group.__doc__)
            for field in dataclasses.fields(group):
                if field.metadata["help"] is not None and (defaults is None or field.name in defaults):
                    add_setting(section, field, defaults[field.name] if defaults else field.default)


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=path, help="a run's folder, or one of its generator files")


def add_truncation(section: "argparse._ActionsContainer") -> None:
    section.add_argument(
        "--truncation",
        metavar="X",
        type=float,
        default=1.0,
        help="below 1, pictures are more typical and less varied; default: 1",
    )


def add_device(section: "argparse._ActionsContainer") -> None:
    section.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N; default: auto")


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
