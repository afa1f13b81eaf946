"""The images that an existing run was trained on."""

from pathlib import Path

from relfast.data.images import Images
from relfast.data.opening import NAMES, open_source
from relfast.data.prepare import prepare
from relfast.data.source import Source
from relfast.recipes.config import Config
from relfast.runs.config_file import Record
from relfast.runs.folder import RunFolder
from relfast.system.console import quoted
from relfast.system.errors import UserError


def is_in_memory(config: Config) -> bool:
    """Whether the run's images were a tensor or a Dataset. Any path is recorded from the root."""
    return config.data.startswith("<")


def find(folder: RunFolder, record: Record, given: object, writable: bool = True) -> Source:
    """Where the user says, where they were, or where they would be had they moved with the folder."""
    if given is not None:
        return open_source(given, writable, record.config.data_version)
    name = record.config.data
    if is_in_memory(record.config):
        raise UserError(
            f"{folder.path} was trained on a {name[1:-1]}. Give that again, to relfast.fit or relfast.score"
        )
    if name not in NAMES and not Path(name).exists():
        if not record.nearby_data or not (folder.path / record.nearby_data).exists():
            raise UserError(
                f"{folder.path} was trained on {name}, which is no longer there. Give its place with --data"
            )
        name = str((folder.path / record.nearby_data).absolute())
    return open_source(name, writable, record.config.data_version)


def check(folder: RunFolder, record: Record, source: Source, images: Images) -> None:
    if images.fingerprint != record.fingerprint:
        raise UserError(
            f"{folder.path} was trained on other images than those now in {source.name}. Give the first ones "
            f"with --data, or start a new run on these with a new --out and --init-from {quoted(folder.path)}"
        )


def training_images(folder: RunFolder, record: Record, given: str | None) -> Images:
    source, config = find(folder, record, given), record.config
    images, _ = prepare(source, config.size, config.channels, bool(config.classes), config.loader != "dali")
    check(folder, record, source, images)
    return images
