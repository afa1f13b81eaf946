"""Chooses and makes the loader that `--loader` means."""

import importlib.util

import torch

from relfast.data.decoding import fits_on_disk
from relfast.data.feeders import Asked, Cached, Resident, Streamed
from relfast.data.images import Images
from relfast.data.order import Order
from relfast.data.source import Source
from relfast.system import hardware
from relfast.system.errors import UserError
from relfast.system.size import Size

_RESIDENT_SHARE = 0.25  # Of the device's memory.


def has_dali() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def choose(name: str, source: Source, size: Size, channels: int, device: torch.device) -> str:
    """The loader that `--loader` means."""
    if source.is_dataset:
        if name in ("auto", "dataset"):
            return "dataset"
        if name != "resident" or source.is_random:
            raise UserError(
                f"--loader {name} cannot serve {source.name}, which has to be asked for its images"
            )
    elif name == "dataset":
        raise UserError("--loader dataset is for a Dataset that is given to relfast.fit")
    if name == "auto":
        if source.count * size.width * size.height * channels <= _RESIDENT_SHARE * hardware.memory(device):
            return "resident"
        # DALI decodes the full-size originals at every step, so it is for sets that the disk cannot hold.
        can_use_dali = source.is_files and channels < 4 and has_dali()
        return "dali" if can_use_dali and not fits_on_disk(source, size, channels) else "cache"
    if name == "dali" and not has_dali():
        raise UserError("--loader dali needs DALI. Run: pip install nvidia-dali-cuda130")
    if name == "dali" and channels == 4:
        raise UserError("DALI drops the alpha channel. Use --loader cache with --channels 4")
    return name


def create(name: str, images: Images, order: Order, device: torch.device) -> Resident | Streamed:
    if name == "dali":
        from relfast.data.dali import Dali

        return Dali(images, order, device)
    if name == "resident":
        return Resident(images, order, device)
    return (Asked if name == "dataset" else Cached)(images, order, device)
