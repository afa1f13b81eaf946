"""From what a user asked for, the data and the machine, to settings in which nothing is left to decide."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from relfast import scores
from relfast.data import loaders
from relfast.data.source import Source
from relfast.recipes import memory, presets, schedule, score_costs, trial
from relfast.recipes.config import Config, Recipe, normal_loss
from relfast.recipes.costs import Costs
from relfast.recipes.own import Own
from relfast.scores.metric import Metric
from relfast.system import fields, hardware
from relfast.system.size import Size

_LIMITS = ("steps", "max_seconds", "target_score")


def checked(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Everything that can be refused before the data is read."""
    given = dict(flags)
    for field in dataclasses.fields(Config):
        if field.name in given:
            fields.check_value(field, given[field.name])
    for name, normal in {"loss": normal_loss, "metric": scores.normal_name}.items():
        if name in given:
            given[name] = normal(given[name])
    for name in given.keys() & {"init_from", "metric_weights", "backbone_weights"}:
        given[name] = str(Path(given[name]).expanduser().absolute())
    if "preset" in given:
        presets.check_name(given["preset"])
    if "device" in given:
        hardware.choose_device(given["device"])
    return given


def _for_own_networks(
    given: Mapping[str, Any], source: Source, own: Own, device: torch.device
) -> dict[str, Any]:
    """The defaults that follow from the caller's networks."""
    values: dict[str, Any] = {}
    if own.generator is not None:
        values["noise"] = given.get("noise", Config.noise)
        drawn = trial.drawn_shape(own.generator, values["noise"], given.get("conditional") == "on", device)
        size = Size(drawn[2], drawn[1])
        # Photos are there to be resized, but an array was given its size on purpose.
        shrinks = source.is_resizable and (source.name == "demo" or min(size) <= min(source.size))
        values["size"] = given.get("size", size if shrinks else source.size)
        trial.check_drawn(drawn, (given.get("channels", source.channels), *values["size"][::-1]))
        values["generator_norm"] = "none"
    if own.critic is not None:
        values["critic_norm"] = "none"
    if own.features is not None:
        values["updates"] = "one-pass"  # So that one pass of the frozen stage serves both updates.
    return values


def _on_device(values: dict[str, Any], source: Source, device: torch.device) -> Config:
    values["device"], values["data"] = str(device), source.name
    if values.get("precision", "auto") == "auto":
        values["precision"] = hardware.auto_precision(device)
    if values.get("metric", "auto") == "auto" and source.name == "demo":
        values["metric"] = "swd"
    shape = values["size"], values["channels"]
    values["loader"] = loaders.choose(values.get("loader", "auto"), source, *shape, device)
    return Config(**values)


def new(given: Mapping[str, Any], source: Source, own: Own, ranks: int) -> Config:
    device = hardware.choose_device(given.get("device", "auto"))
    given = {**_for_own_networks(given, source, own, device), **given, **own.settings()}
    situation = presets.Situation(given, device, source.size, source.count, source.name == "demo", ranks)
    preset = given.get("preset") or presets.default(situation)
    values = {"preset": preset, "channels": source.channels, **presets.PRESETS[preset](situation)}
    if "max_seconds" in given:
        del values["steps"]
    if "init_from" in given and values.get("critic_norm") == "batch":
        # Unless it came with the old critic, batch norm has no weights to start from.
        values["critic_norm"] = "none" if situation.loss[1] else "spectral"
    return _on_device(values | given, source, device)


def continued(given: Mapping[str, Any], old: Config, source: Source) -> Config:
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
    return _on_device(vars(old) | changes, source, device)


def estimated(
    costs: Costs, metric: Metric | None, images: int, chosen: Collection[str], ranks: int
) -> Config:
    """With the settings that follow from the run's costs. Those named in `chosen` stay as they are."""
    memory.check(costs, images, ranks)
    config = costs.config
    values: dict[str, Any] = {
        "metric": metric.name if metric else "none",
        "eval_samples": config.eval_samples,
    }
    if "eval_samples" not in chosen:
        values["eval_samples"] = score_costs.quick_samples(metric, costs.device)
    if "eval_every" not in chosen:
        values["eval_every"] = score_costs.interval(costs, metric, values["eval_samples"])
    if config.full_score == "auto":
        values["full_score"] = "on" if score_costs.takes_full_score(costs, metric, images) else "off"
    if config.compile == "auto":
        values["compile"] = "on" if costs.is_worth_compiling() else "off"
    steps = config.max_seconds / costs.step_seconds if config.max_seconds else config.steps
    assert steps
    return schedule.fitted(dataclasses.replace(config, **values), steps, chosen)
