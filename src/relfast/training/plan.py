"""Turns flags, a preset, the data and the machine into one run's settings. It writes nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relfast import hardware, presets, scores, settings
from relfast.config import Config, Recipe, normal_loss
from relfast.data.sources import Source, fingerprint, open_source
from relfast.errors import UserError
from relfast.runs.folder import RunFolder
from relfast.training import costs

_LIMITS = ("steps", "max_seconds", "target_score")


class Plan(NamedTuple):
    config: Config
    source: Source
    images: np.ndarray
    fingerprint: str
    continues: tuple[Config, str] | None  # What the folder held.


def _checked(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Everything that can be refused before the data is read."""
    given = dict(flags)
    for field in dataclasses.fields(Config):
        if field.name in given:
            settings.check_value(field, given[field.name])
    if "loss" in given:
        given["loss"] = normal_loss(given["loss"])
    presets.check_name(given.get("preset", "fast"))
    scores.check_name(given.get("metric", "auto"))
    hardware.choose_device(given.get("device", "auto"))
    return given


def _new(given: Mapping[str, Any], source: Source) -> Config:
    device = hardware.choose_device(given.get("device", "auto"))
    situation = presets.Situation(given, device, source.size, source.name == "demo")
    values = {"channels": source.channels, **presets.PRESETS[given.get("preset", "fast")](situation)}
    if "max_seconds" in given:
        del values["steps"]
    values |= {**given, "data": source.name, "device": str(device)}
    if values.get("precision", "auto") == "auto":
        values["precision"] = "bf16" if hardware.has_bfloat16(device) else "fp32"
    if values.get("metric", "auto") == "auto":
        values["metric"] = "swd"
    if values["metric"].startswith("fd:") and device.type == "cuda":
        values.setdefault("eval_samples", 10_000)
    config = Config(**values)
    return (
        config
        if "eval_every" in given
        else dataclasses.replace(config, eval_every=costs.eval_interval(config))
    )


def _continued(given: Mapping[str, Any], old: Config, folder: RunFolder) -> Config:
    fixed = settings.names(Recipe)
    differences = [
        f"{settings.flag(name)} {getattr(old, name)}, not {value}"
        for name, value in given.items()
        if name in fixed and value not in ("auto", getattr(old, name))
    ]
    if differences:
        raise UserError(f"{folder.path} was trained with {' and '.join(differences)}. Choose a new --out")
    changes = {name: value for name, value in given.items() if name not in fixed}
    if "steps" in given or "max_seconds" in given:
        # An old limit that has been reached must not keep the run from being extended.
        changes = dict.fromkeys(_LIMITS) | changes
    device = given.get("device", old.device if old.device in hardware.devices() else "auto")
    changes["device"] = str(hardware.choose_device(device))
    return dataclasses.replace(old, **changes)


def make(flags: Mapping[str, Any], folder: RunFolder | None) -> Plan:
    """`flags` holds only the settings that the user gave."""
    given = _checked(flags)
    found = folder.read() if folder else None
    if folder and found:
        config = _continued(given, found[0], folder)
        source = open_source(config.data)
        config = dataclasses.replace(config, data=source.name)
    else:
        source = open_source(given.get("data", "demo"))
        config = _new(given, source)
    costs.check_memory(config, source.count)
    if config.compile == "auto":
        config = dataclasses.replace(config, compile="on" if costs.is_worth_compiling(config) else "off")
    images = source.images(config.size, config.channels)
    digest = fingerprint(images)
    if folder and found and digest != found[1]:
        raise UserError(
            f"{folder.path} was trained on other images than those now in {source.name}. "
            "Give the first ones with --data, or choose a new --out"
        )
    return Plan(config, source, images, digest, found)
