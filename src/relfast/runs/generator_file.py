"""A generator's weights and architecture in one file."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from relfast.models.architecture import Architecture
from relfast.models.sampler import Sampler
from relfast.runs import migrations
from relfast.runs.tensor_file import load_tensors, save_tensors
from relfast.system import fields, modules
from relfast.system.errors import UserError

LATEST, BEST = "generator.safetensors", "best.safetensors"


def save(path: Path, sampler: Sampler, **record: Any) -> None:
    architecture = fields.to_json(sampler.architecture, Architecture)
    save_tensors(
        path, sampler.network.state_dict(), architecture=architecture, classes=sampler.classes, **record
    )


def load_generator(
    path: str | PathLike[str], device: str = "cpu", network: nn.Module | None = None
) -> Sampler:
    """The generator of a run folder, or of one of its `.safetensors` files.

    If the run trained a generator of your own, `network` is such a module. A copy of it takes the weights.
    """
    path = Path(path).expanduser()
    file = path / LATEST if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"{file} does not exist. Name a run folder that has been saved, or a generator's file"
        )
    tensors, record = load_tensors(file)
    try:
        values = migrations.upgraded(record["architecture"], record["format_version"], Architecture)
        architecture, classes = fields.from_json(Architecture, values), record["classes"]
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{file} does not hold a generator. A run's are {LATEST} and {BEST}") from None
    if architecture.own_generator == "on" and not isinstance(network, nn.Module):
        raise UserError(
            f"{file} holds the weights of a generator that is not relfast's, and a file never holds code. "
            "Call relfast.load_generator(path, network=...) with that module"
        )
    if architecture.own_generator == "off" and network is not None:
        raise UserError(f"{file} holds one of relfast's generators, so it takes no network")
    sampler = Sampler(architecture, classes, modules.unwrapped(network))
    if misfit := modules.misfit(tensors, sampler.network.state_dict()):
        raise UserError(f"{file} does not fit the network: {misfit}")
    sampler.network.load_state_dict(tensors)
    return sampler.to(device)
