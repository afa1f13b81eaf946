"""Files that are either whole or absent, and that cannot run code."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from relfast.errors import UserError

FORMAT_VERSION = 1
PARTIAL = ".partial"


class DamagedError(UserError):
    """A file is not as it was written."""


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot write {path}: {error.strerror or error}")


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
        if os.name == "posix":  # The new name has to be on the disk before an older file is pruned.
            sync(path.parent)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_version(record: Mapping[str, Any], path: Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} was written by a newer relfast (format {record['format_version']}). Upgrade it"
        )


def _checksum(tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> int:
    total = zlib.crc32(json.dumps(record).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return total


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **record: Any) -> None:
    # Cloned, since safetensors refuses views of one buffer.
    separate = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    record = {"format_version": FORMAT_VERSION, **record}
    metadata = {"relfast": json.dumps(record | {"crc32": _checksum(separate, record)})}
    with replacing(path) as file:
        file.write(safetensors.torch.save(separate, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the record that `save_tensors` was given."""
    with (
        contextlib.suppress(SafetensorError, KeyError, TypeError, json.JSONDecodeError),
        safe_open(path, "pt") as file,
    ):
        record = json.loads((file.metadata() or {})["relfast"])
        check_version(record, path)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if record.pop("crc32") == _checksum(tensors, record):
            return tensors, record
    raise DamagedError(f"{path} is damaged, or was not written by relfast")
