"""Turns flags, a preset, the data and the machine into one run's settings. It writes only to the cache."""

import dataclasses
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from relfast import scores
from relfast.data import loaders
from relfast.data.images import Images
from relfast.data.opening import open_source
from relfast.data.prepare import prepare
from relfast.data.source import Source
from relfast.recipes import costs, memory, presets, score_costs
from relfast.recipes.config import Config, Recipe, normal_loss
from relfast.runs import fine_tuning, origin
from relfast.runs.config_file import Record
from relfast.runs.folder import RunFolder
from relfast.scores.metric import Metric
from relfast.system import fields, hardware
from relfast.system.console import printable, quoted
from relfast.system.errors import UserError
from relfast.system.world import ALONE, World

_LIMITS = ("steps", "max_seconds", "target_score")


class Plan(NamedTuple):
    config: Config
    images: Images
    report: list[str]
    metric: Metric | None
    continues: Record | None  # What the folder held.


def _checked(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Everything that can be refused before the data is read."""
    given = dict(flags)
    for field in dataclasses.fields(Config):
        if field.name in given:
            fields.check_value(field, given[field.name])
    for name, normal in {"loss": normal_loss, "metric": scores.normal_name}.items():
        if name in given:
            given[name] = normal(given[name])
    for name in given.keys() & {"init_from", "metric_weights"}:
        given[name] = str(Path(given[name]).expanduser().absolute())
    presets.check_name(given.get("preset", "fast"))
    if "device" in given:
        hardware.choose_device(given["device"])
    return given


def _new(given: Mapping[str, Any], source: Source, ranks: int) -> Config:
    device = hardware.choose_device(given.get("device", "auto"))
    situation = presets.Situation(given, device, source.size, source.count, source.name == "demo", ranks)
    values = {"channels": source.channels, **presets.PRESETS[given.get("preset", "fast")](situation)}
    if "max_seconds" in given:
        del values["steps"]
    if "init_from" in given and values.get("critic_norm") == "batch":
        # Unless it came with the old critic, batch norm has no weights to start from.
        values["critic_norm"] = "none" if situation.loss[1] else "spectral"
    values |= {**given, "device": str(device)}
    return Config(**values)


def _continued(given: Mapping[str, Any], old: Config, folder: RunFolder) -> Config:
    if differences := fields.differences(given, old, fields.names(Recipe)):
        advice = "Choose a new --out"
        if not fields.differences(given, old, fine_tuning.fixed_settings(old, given)):
            data = "" if "data" in given else f" --data {quoted(old.data)}"
            advice += f", and add --init-from {quoted(folder.path)}{data} to keep its weights"
        raise UserError(f"{folder.path} was trained with {differences}. {advice}")
    changes = {name: value for name, value in given.items() if name not in fields.names(Recipe)}
    if "steps" in given or "max_seconds" in given:
        # An old limit that has been reached must not keep the run from being extended.
        changes = dict.fromkeys(_LIMITS) | changes
    if "target_score" in given and old.full_score == "off":
        changes.setdefault("full_score", "auto")
    device = hardware.choose_device(
        given.get("device", old.device if old.device in hardware.devices() else "auto")
    )
    if device.type != old.device.partition(":")[0] or (old.loader == "dali" and not loaders.has_dali()):
        changes = {"loader": "auto", "compile": "auto"} | changes
    changes["device"] = str(device)
    return dataclasses.replace(old, **changes)


def _metric(config: Config, world: World, load: bool) -> Metric | None:
    def create(name: str) -> Metric | None:
        return scores.create(name, torch.device(config.device), config.metric_weights, load)

    # The first rank decides what "auto" is, and fills the cache for the others.
    first = create(config.metric) if world.is_first else None
    name = world.from_first(lambda: first.name if first else "none")
    return first if world.is_first else create(name)


def _fitted(config: Config, source: Source, metric: Metric | None, chosen: set[str], ranks: int) -> Config:
    """With every "auto" decided. `chosen` names the settings that are not to be worked out."""
    device = torch.device(config.device)

    def changed(**values: Any) -> Config:
        return dataclasses.replace(config, **values)

    config = changed(data=source.name, metric=metric.name if metric else "none")
    config = changed(loader=loaders.choose(config.loader, source, config.size, config.channels, device))
    memory.check(config, source.count, ranks)
    if "eval_samples" not in chosen:
        config = changed(eval_samples=score_costs.quick_samples(metric, device))
    if "eval_every" not in chosen:
        config = changed(eval_every=score_costs.interval(config, metric))
    if config.full_score == "auto":
        config = changed(
            full_score="on" if score_costs.takes_full_score(config, metric, source.count) else "off"
        )
    if config.compile == "auto":
        config = changed(compile="on" if costs.is_worth_compiling(config) else "off")
    return config


def _check_machine(config: Config, folder: RunFolder | None, world: World) -> None:
    if config.batch_size % world.size:
        raise UserError(f"--batch-size {config.batch_size} cannot be shared equally among {world.size} ranks")
    if config.tensorboard == "on" and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard needs TensorBoard. Run: pip install tensorboard")
    if config.tensorboard == "on" and folder and printable(str(folder.path)) != str(folder.path):
        raise UserError(f"--tensorboard needs a folder whose name is UTF-8, and {folder.path} is not")


def make(
    flags: Mapping[str, Any], folder: RunFolder | None, world: World = ALONE, dry_run: bool = False
) -> Plan:
    """`flags` holds only the settings that the user gave. A dry run caches and downloads nothing."""
    given = _checked(flags)
    found = world.from_first(lambda: folder.read() if folder else None)
    if folder and found:
        config = _continued(given, found.config, folder)
        source = origin.find(folder, found, given.get("data"), not dry_run)
    else:
        if "init_from" in given:
            given = world.from_first(lambda: fine_tuning.inherited(given)) | given
        source = open_source(given.get("data", "demo"), not dry_run)
        config = _new(given, source, world.size)
    if config.precision == "auto":
        precision: Any = hardware.auto_precision(torch.device(config.device))
        config = dataclasses.replace(config, precision=precision)
    if config.metric == "auto" and source.name == "demo":
        config = dataclasses.replace(config, metric="swd")
    _check_machine(config, folder, world)
    metric = _metric(config, world, load=not dry_run)
    config = _fitted(config, source, metric, set(fields.names(Config) if found else given), world.size)

    images, report = prepare(
        source, config.size, config.channels, config.conditional == "on", config.loader != "dali"
    )
    config = dataclasses.replace(config, classes=len(images.classes))
    if folder and found:
        origin.check(folder, found, source, images)
    mine = fields.to_json(config, Recipe), images.fingerprint
    if world.from_first(lambda: mine) != mine:
        raise UserError(f"rank {world.rank} has other images, flags or hardware than rank 0")
    # The rest decides which calls the ranks make together, so the first rank's choices hold.
    shared = world.from_first(
        lambda: {name: getattr(config, name) for name in ("eval_every", "full_score", "compile")}
    )
    return Plan(dataclasses.replace(config, **shared), images, report, metric, found)
