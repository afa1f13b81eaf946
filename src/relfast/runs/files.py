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
from safetensors import SafetensorError
from torch import Tensor

from relfast.errors import UserError
from relfast.runs.migrations import FORMAT_VERSION, check_version

PARTIAL = ".partial"
_LONGEST_HEADER = 10**8  # safetensors' own limit.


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
    try:
        # safetensors' own reader of files takes only paths that are UTF-8.
        with path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))
        record = json.loads(json.loads(header)["__metadata__"]["relfast"])
        check_version(record["format_version"], path)
        tensors = safetensors.torch.load(path.read_bytes())
        if record.pop("crc32") == _checksum(tensors, record):
            return tensors, record
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError):
        pass
    raise DamagedError(f"{path} is damaged, or was not written by relfast")
