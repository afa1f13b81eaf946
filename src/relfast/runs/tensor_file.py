"""Tensors and a record in one file, which has a checksum and cannot run code."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from relfast.runs.migrations import FORMAT_VERSION, check_version
from relfast.system.atomic import replacing
from relfast.system.errors import UserError

_LONGEST_HEADER = 10**8  # safetensors' own limit.


class DamagedError(UserError):
    """A file is not as it was written."""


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
