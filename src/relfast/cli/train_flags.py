"""The flags of `relfast train`: one for each setting, with the defaults that a run would really take."""

import dataclasses
from typing import Any

import torch

from relfast.cli import command
from relfast.recipes import presets
from relfast.recipes.config import Config
from relfast.system.size import Size

_MOST_NEEDED = ("data", "size", "max_seconds", "steps", "conditional", "init_from")
# Sets that each of the two usual presets is chosen for: an image's side, and how many there are.
_USUAL_SETS = {"fast": [(32, 1000), (256, 50_000)], "photos": [(64, 1000), (512, 50_000)]}
_WORKED_OUT = {"eval_samples": "from the metric and the device", "eval_every": "from the run's length"}


def _preset_values(preset: str, device: str) -> list[presets.Values]:
    return [
        presets.PRESETS[preset](presets.Situation({}, torch.device(device), Size(side, side), count))
        for side, count in _USUAL_SETS[preset]
    ]


def _default_under(
    field: dataclasses.Field[Any], on_cpu: list[presets.Values], on_gpu: list[presets.Values]
) -> str:
    cpu, gpu = ({values.get(field.name, field.default) for values in each} for each in (on_cpu, on_gpu))
    if len(cpu) > 1 or len(gpu) > 1:
        return "from the data"
    first, second = (
        "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
        for value in (*cpu, *gpu)
    )
    return first if first == second else f"{first} ({second} on a GPU)"


def _defaults() -> dict[str, str]:
    """In words. `Config`'s own defaults are the paper's, which a run takes only if it is asked to."""
    values = [[_preset_values(preset, device) for device in ("cpu", "cuda")] for preset in _USUAL_SETS]
    found = {}
    for field in dataclasses.fields(Config):
        fast, photos = (_default_under(field, *each) for each in values)
        found[field.name] = fast if fast == photos else f"{fast}, or {photos} for photos"
    return found | _WORKED_OUT


def parser(description: str | None) -> command.Parser:
    result, defaults = (
        command.Parser("relfast.train", description, "--data PHOTOS [--out RUN] [flags]"),
        _defaults(),
    )
    settings = {field.name: field for field in dataclasses.fields(Config)}
    first = result.add_argument_group("Most runs need only these")
    for name in _MOST_NEEDED:
        command.add_setting(first, settings[name], defaults[name])
        if name == "data":
            text = "the run's folder; default: a new one under runs/"
            first.add_argument("--out", metavar="RUN", type=command.path, help=text)
    first.add_argument(
        "--dry-run", action="store_true", help="check the data and say what would happen, but write nothing"
    )
    result.add_settings(Config, {name: text for name, text in defaults.items() if name not in _MOST_NEEDED})
    return result
