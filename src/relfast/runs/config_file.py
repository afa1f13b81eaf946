"""config.json. People edit it, so each mistake in it gets a message of its own."""

import contextlib
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from relfast.recipes.config import Config
from relfast.runs import migrations
from relfast.system import atomic, fields
from relfast.system.errors import UserError

NAME = "config.json"
_OWN_KEYS = {"format_version", "data_fingerprint", "data_nearby", "versions"}


class Record(NamedTuple):
    """What config.json holds."""

    config: Config
    fingerprint: str
    nearby_data: str | None  # The way from the folder to its data, for when both have moved.
    notes: dict[str, Any]  # Keys that someone has added.


def _record(stored: Any) -> Record:
    if not isinstance(stored, dict):
        raise UserError("it must hold one JSON object")
    if type(stored.get("format_version")) is not int or stored["format_version"] < 1:
        raise UserError('"format_version" must be the whole number that relfast wrote')
    values = migrations.upgraded(stored, stored["format_version"], Config)
    for name in [*fields.names(Config), "data_fingerprint"]:
        if name not in values:
            raise UserError(f'"{name}" is missing. Put it back')
    if not isinstance(nearby := stored.get("data_nearby"), str | None):
        raise UserError('"data_nearby" must be a path or null')
    config = fields.from_json(Config, {name: values.pop(name) for name in fields.names(Config)})
    if config.steps is None and config.max_seconds is None:
        raise UserError('"steps" and "max_seconds" cannot both be null')
    notes = {name: value for name, value in values.items() if name not in _OWN_KEYS}
    return Record(config, stored["data_fingerprint"], nearby, notes)


def read(path: Path) -> Record:
    try:
        stored = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON at line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if isinstance(stored, dict) and isinstance(stored.get("format_version"), int):
        migrations.check_version(stored["format_version"], path)
    try:
        return _record(stored)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def write(path: Path, config: Config, fingerprint: str, notes: dict[str, Any]) -> None:
    nearby = None
    with contextlib.suppress(ValueError):  # Windows has no way from one drive to another.
        nearby = os.path.relpath(config.data, path.parent.resolve()) if os.path.isabs(config.data) else None
    record = {
        "format_version": migrations.FORMAT_VERSION,
        **fields.to_json(config),
        "data_fingerprint": fingerprint,
        "data_nearby": nearby,
        "versions": {name: version(name) for name in ("relfast", "torch", "numpy", "pillow")},
        **notes,
    }
    with atomic.replacing(path) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")
