"""Brings what an earlier release wrote up to today's format. Every reader of a run goes through here.

To add a setting, raise FORMAT_VERSION if a release has the current one, and give the setting a line below.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relfast.system import fields
from relfast.system.errors import UserError

FORMAT_VERSION = 2

# The settings that each version added, with the values that keep an older run's behaviour.
_ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {
        "data_version": 1,
        "backbone": "none",
        "backbone_digest": None,
        "backbone_weights": None,
        "muon_iterations": 5,
        "own_generator": "off",
        "own_critic": "off",
        "own_features": None,
        "own_terms": None,
    },
}


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer relfast (format {version}). Upgrade it")


def upgraded(values: Mapping[str, Any], version: int, cls: type) -> dict[str, Any]:
    """Settings of `cls` that were stored in this format version, with those that have been added since."""
    added = {
        name: value
        for later in range(version + 1, FORMAT_VERSION + 1)
        for name, value in _ADDED_SETTINGS[later].items()
        if name in fields.names(cls)
    }
    return added | dict(values)
