"""A generator's weights and architecture in one file."""

from os import PathLike
from pathlib import Path
from typing import Any

from relfast.models.architecture import Architecture
from relfast.models.sampler import Sampler
from relfast.runs import migrations
from relfast.runs.tensor_file import load_tensors, save_tensors
from relfast.system import fields
from relfast.system.errors import UserError

LATEST, BEST = "generator.safetensors", "best.safetensors"


def save(path: Path, sampler: Sampler, **record: Any) -> None:
    architecture = fields.to_json(sampler.architecture, Architecture)
    save_tensors(
        path, sampler.network.state_dict(), architecture=architecture, classes=sampler.classes, **record
    )


def load(path: str | PathLike[str], device: str = "cpu") -> Sampler:
    path = Path(path).expanduser()
    file = path / LATEST if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"{file} does not exist. Name a run folder that has been saved, or a generator's file"
        )
    tensors, record = load_tensors(file)
    try:
        architecture = migrations.upgraded(record["architecture"], record["format_version"], Architecture)
        sampler = Sampler(fields.from_json(Architecture, architecture), record["classes"])
        sampler.network.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise UserError(f"{file} does not hold a generator. A run's are {LATEST} and {BEST}") from None
    return sampler.to(device)
