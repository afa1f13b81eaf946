"""Opens whatever `--data` can name, and images that a caller has in memory."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from relfast.data import array_files, arrays, dataset, torchvision_sets
from relfast.data.cache import Cache, stamp
from relfast.data.containers import OneFile, archive_kind, open_container
from relfast.data.demo import Demo
from relfast.data.file_set import Files
from relfast.data.rules import DATA_VERSION, RULES, Rules
from relfast.data.source import Source
from relfast.system.errors import UserError

NAMES = ("demo", *torchvision_sets.SETS)
_ARRAY_SUFFIXES = (".npy", ".npz")


def _labelled(
    name: str, found: torchvision_sets.Labelled, state: object, writable: bool, rules: Rules
) -> Source:
    cache = Cache(name, state, writable, rules.version)
    return arrays.Array(name, found[0], partial(np.asarray, found[1]), cache, rules)


def _no_labels() -> np.ndarray:
    raise UserError("--conditional needs classes. Give a TensorDataset of the images and their labels")


def _in_memory(data: Any, rules: Rules) -> Source:
    if isinstance(data, Tensor | np.ndarray):
        name = f"<{type(data).__name__}>"
        unwritten = Cache(name, None, writable=False, version=rules.version)
        return arrays.Array(name, dataset.as_array(data), _no_labels, unwritten, rules)
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        advice = ". Give its dataset" if isinstance(data, DataLoader) else ""
        raise UserError(
            "the images must be a path, a tensor, an array or a map-style Dataset, "
            f"not a {type(data).__name__}{advice}"
        )
    return dataset.Dataset(data)


def open_source(data: Any, writable: bool = True, version: int = DATA_VERSION) -> Source:
    """Unless `writable`, nothing is cached or downloaded. `version` is that of the rules to read it by."""
    if version not in RULES:
        raise UserError(f"this relfast does not know data version {version}. Upgrade it")
    rules = RULES[version]
    if not isinstance(data, str | os.PathLike):
        return _in_memory(data, rules)
    name = os.fspath(data)
    if name in NAMES:
        source = (
            Demo()
            if name == "demo"
            else _labelled(name, torchvision_sets.by_name(name, writable), None, writable, rules)
        )
        source.rules = rules
        if Path(name).exists():
            source.notes = [f"this is the built-in set. For the one in this folder, write ./{name}"]
        return source
    path = Path(os.path.expanduser(name))  # Path's own raises if a name that begins with ~ is not a user's.
    if not name or not path.exists():
        raise UserError(
            f"{name!r}: no such file or folder. Give a folder, an archive, an array, "
            f"or one of {', '.join(NAMES)}"
        )
    # A link's own name says what it is: its target in a store of files may have no suffix.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if path.is_file() and path.suffix.lower() in _ARRAY_SUFFIXES:
        cache = Cache(str(path), stamp(path.stat()), writable, version)
        return arrays.Array(str(path), arrays.load(path), partial(arrays.load, path, "labels"), cache, rules)
    if path.is_dir() and (found := torchvision_sets.on_disk(path)):
        state = [stamp(file.stat()) for file in sorted(found[1].iterdir())]
        return _labelled(str(path), found[0], state, writable, rules)
    container = open_container(path, writable, rules)
    return array_files.ArrayFiles(container) if array_files.are_in(container) else Files(container)


def open_photos(path: Path) -> Source:
    """One image, or any set that is on the disk. Nothing is cached."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder. Give an image, or a folder of them")
    if path.is_file() and not archive_kind(path) and path.suffix.lower() not in _ARRAY_SUFFIXES:
        return Files(OneFile(path, Rules()))
    return open_source(path.absolute(), writable=False)
