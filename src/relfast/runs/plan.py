"""Everything that is settled before a run starts: its settings, images, networks and metric.

It writes only to the cache.
"""

import dataclasses
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from relfast import scores
from relfast.data.images import Images
from relfast.data.opening import open_source
from relfast.data.prepare import prepare
from relfast.data.source import Source
from relfast.engine.step import Step
from relfast.recipes import build, frozen_stage, resolve, trial
from relfast.recipes.config import Config, Recipe
from relfast.recipes.own import NOTHING, Own
from relfast.runs import fine_tuning, origin
from relfast.runs.config_file import Record
from relfast.runs.folder import RunFolder
from relfast.scores.metric import Metric
from relfast.system import fields
from relfast.system.console import printable, quoted
from relfast.system.errors import UserError
from relfast.system.world import ALONE, World


class Plan(NamedTuple):
    config: Config
    images: Images
    report: list[str]
    metric: Metric | None
    own: Own
    networks: trial.Networks
    continues: Record | None  # What the folder held.

    def step(self, world: World = ALONE, dtype: torch.dtype | None = None) -> Step:
        config = self.config
        return build.step(
            config,
            self.images,
            torch.device(config.device),
            own=self.own,
            networks=self.networks,
            loader=config.loader,
            micro_batch=config.micro_batch,
            world=world,
            dtype=dtype,
        )


def _check_same_recipe(given: Mapping[str, Any], own: Own, old: Config, folder: RunFolder) -> None:
    own.check_networks(old, folder.path)
    if own.terms != old.own_terms:
        raise UserError(f"{folder.path} needs the terms that it was trained with: {old.own_terms or 'none'}")
    if differences := fields.differences(given, old, fields.names(Recipe)):
        advice = "Choose a new --out"
        if not fields.differences(given, old, fine_tuning.fixed_settings(old, given)):
            data = "" if "data" in given or origin.is_in_memory(old) else f" --data {quoted(old.data)}"
            advice += f", and add --init-from {quoted(folder.path)}{data} to keep its weights"
        raise UserError(f"{folder.path} was trained with {differences}. {advice}")


def _new(given: Mapping[str, Any], source: Source, own: Own, world: World, download: bool) -> Config:
    config = resolve.new(given, source, own, world.size)
    if config.backbone == "none" or "preset" in given or config.backbone_weights:
        return config
    if not (cause := world.from_first(lambda: frozen_stage.why_missing(download))):
        return config
    print(f"Using --preset fast, whose critic on pixels learns photos more slowly: {cause}.", file=sys.stderr)
    return resolve.new({**given, "preset": "fast"}, source, own, world.size)


def _check_machine(config: Config, folder: RunFolder | None, world: World) -> None:
    if config.batch_size % world.size:
        raise UserError(f"--batch-size {config.batch_size} cannot be shared equally among {world.size} ranks")
    if config.tensorboard == "on" and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard needs TensorBoard. Run: pip install tensorboard")
    if config.tensorboard == "on" and folder and printable(str(folder.path)) != str(folder.path):
        raise UserError(f"--tensorboard needs a folder whose name is UTF-8, and {folder.path} is not")


def _metric(config: Config, world: World, load: bool) -> Metric | None:
    def create(name: str) -> Metric | None:
        return scores.create(name, torch.device(config.device), config.metric_weights, load)

    # The first rank decides what "auto" is, and fills the cache for the others.
    first = create(config.metric) if world.is_first else None
    name = world.from_first(lambda: first.name if first else "none")
    return first if world.is_first else create(name)


def _agreed(config: Config, images: Images, world: World) -> Config:
    # With --max-seconds, the schedule follows from an estimate of the card's speed.
    timing = {name: getattr(config, name) for name in ("anneal", "warm_up") if config.max_seconds}
    config = dataclasses.replace(config, **world.from_first(lambda: timing))
    mine = fields.to_json(config, Recipe), images.fingerprint
    if world.from_first(lambda: mine) != mine:
        raise UserError(f"rank {world.rank} has other images, flags or hardware than rank 0")
    # The rest decides which calls the ranks make together, so the first rank's choices hold.
    shared = {name: getattr(config, name) for name in ("eval_every", "full_score", "compile")}
    return dataclasses.replace(config, **world.from_first(lambda: shared))


def make(
    flags: Mapping[str, Any],
    folder: RunFolder | None,
    world: World = ALONE,
    dry_run: bool = False,
    own: Own = NOTHING,
) -> Plan:
    """`flags` holds only the settings that the user gave, and its "data" may be images in memory.

    A dry run caches and downloads nothing.
    """
    data = flags.get("data")
    given = resolve.checked({**flags, "data": ""} if "data" in flags else flags)
    own.check_settings(given)
    found = world.from_first(lambda: folder.read() if folder else None)
    if folder and found:
        _check_same_recipe(given, own, found.config, folder)
        source = origin.find(folder, found, data, not dry_run)
        config = resolve.continued(given, found.config, source)
    else:
        if "init_from" in given:
            given = world.from_first(lambda: fine_tuning.inherited(given, own)) | given
        source = open_source("demo" if data is None else data, not dry_run)
        config = _new(given, source, own, world, not dry_run)
    own.check_loss(config)
    _check_machine(config, folder, world)
    networks = trial.networks(config, own, world.size)
    metric = _metric(config, world, load=not dry_run)
    backbone = frozen_stage.loaded(config) if config.backbone != "none" and not dry_run else None
    chosen = fields.names(Config) if found else flags
    config = resolve.estimated(networks.costs, metric, source.count, chosen, world.size)

    images, report = prepare(
        source, config.size, config.channels, config.conditional == "on", config.loader != "dali"
    )
    if folder and found:
        origin.check(folder, found, source, images)
    if config.classes != len(images.classes):
        config = dataclasses.replace(config, classes=len(images.classes))
        networks = trial.networks(config, own, world.size)  # Now with the highest label.
    if backbone:
        config = dataclasses.replace(config, backbone_digest=backbone[1])
        networks = networks._replace(features=frozen_stage.network(backbone[0], images))
    config = _agreed(config, images, world)
    networks = networks._replace(costs=networks.costs._replace(config=config))
    return Plan(config, images, report, metric, own, networks, found)
