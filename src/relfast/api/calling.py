"""What a call from Python needs that a command does not: keywords for flags, and the caller's state kept."""

import contextlib
import dataclasses
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from relfast.recipes.config import Config
from relfast.system import console, fields, seeding
from relfast.system.errors import UserError, unknown
from relfast.system.size import Size

_FIELDS = {field.name: field for field in dataclasses.fields(Config) if field.metadata["help"] is not None}
_KEYWORDS = {fields.flag(name): name for name in [*_FIELDS, "out", "dry_run", "samples"]}


def _setting(field: dataclasses.Field[Any], value: object) -> object:
    if fields.value_type(field) is Size:
        return Size.parse(value)
    if isinstance(value, bool):
        return ("on" if value else "off") if "on" in fields.choices(field) else value
    if isinstance(value, numbers.Real):  # NumPy's own numbers would not go into JSON.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike | torch.device):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return value


def flags(keywords: Mapping[str, object]) -> dict[str, Any]:
    """As the command line gives them. None stands for the default."""
    for name in keywords.keys() - _FIELDS.keys():
        raise unknown("keyword", name, _FIELDS)
    return {name: _setting(_FIELDS[name], value) for name, value in keywords.items() if value is not None}


@contextlib.contextmanager
def as_a_guest() -> Iterator[None]:
    """Works in torch's default modes, leaves the caller's as they were, and names keywords in errors."""
    dtype = torch.get_default_dtype()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for mode in (
            torch.inference_mode(False),
            torch.enable_grad(),
            seeding.preserved(),
            console.forgiving(),
        ):
            stack.enter_context(mode)
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        try:
            yield
        except UserError as error:
            error.args = (re.sub(r"(?<!\S)--[a-z0-9-]+", lambda m: _KEYWORDS.get(m[0], m[0]), str(error)),)
            raise
