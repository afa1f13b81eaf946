"""Files that are either whole or absent, and that cannot run code."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from relfast.errors import UserError

FORMAT_VERSION = 1
PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_version(record: Mapping[str, Any], path: Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} was written by a newer relfast (format {record['format_version']}). Upgrade it"
        )


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **record: Any) -> None:
    metadata = {"relfast": json.dumps({"format_version": FORMAT_VERSION, **record})}
    # Cloned, since safetensors refuses views of one buffer.
    separate = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(separate, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the record that `save_tensors` was given."""
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {})["relfast"])
            check_version(record, path)
            return {name: file.get_tensor(name).clone() for name in file.keys()}, record  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError):
        raise UserError(f"{path} is damaged, or was not written by relfast") from None
