"""Why torch cannot use an NVIDIA card that the machine has, and what mends that."""

import ctypes
import re
import sys
import warnings
from importlib.metadata import version
from typing import NamedTuple

import torch

# From cuda.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_DRIVER_MISMATCH = (803, 804)
_DRIVERS = {12: 525, 13: 580}  # The oldest that each CUDA runs on, by NVIDIA's release notes.


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cuda: tuple[int, int]  # The newest that its driver runs.


class _Build(NamedTuple):
    tag: str
    cuda: int
    oldest: tuple[int, int]
    newest: tuple[int, int]


# Every torch from 2.11 to 2.14 comes in these two builds. The limits are compute capabilities.
_BUILDS = [_Build("cu130", 13, (7, 5), (12, 9)), _Build("cu126", 12, (5, 0), (9, 0))]
_LATER_TAG = "cu132"  # Later ones have this as their default, and no build for CUDA 12.
_LAST_FOR_CUDA_12 = {"torch": "2.14.1", "torchvision": "0.29.1"}


def usable() -> int:
    """How many GPUs torch can start. `device_count` alone also counts those whose driver is too old."""
    with warnings.catch_warnings(action="ignore"):  # `problem` says it better.
        return torch.cuda.device_count() if torch.cuda.is_available() and not _start_error() else 0


def _start_error() -> str | None:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # A torch without CUDA asserts.
        return str(error).splitlines()[0]
    return None


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _card(driver: ctypes.CDLL, index: int) -> Card | None:
    """The driver answers whatever torch is installed, and it obeys CUDA_VISIBLE_DEVICES."""
    device, major, minor, cuda = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index):
        return None
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    driver.cuDriverGetVersion(ctypes.byref(cuda))
    return Card(
        name.value.decode(), (major.value, minor.value), (cuda.value // 1000, cuda.value % 1000 // 10)
    )


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its own generation, and PTX on all later cards."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _remedy(card: Card) -> str:
    builds = [build for build in _BUILDS if build.oldest <= card.capability <= build.newest]
    if not builds:
        return "https://pytorch.org/get-started/locally/ shows whether another torch supports it"
    for build in builds:
        if build.cuda <= card.cuda[0]:
            versions = {name: version(name).split("+")[0] for name in ("torch", "torchvision")}
            tag = build.tag
            if torch.__version__ >= "2.15":
                versions, tag = (_LAST_FOR_CUDA_12, tag) if build.cuda == 12 else (versions, _LATER_TAG)
            # Without the tag, pip would take the installed build for the one that was asked for.
            pins = [f"{name}=={number}+{tag}" for name, number in versions.items()]
            return f"Run: pip install {' '.join(pins)} --index-url https://download.pytorch.org/whl/{tag}"
    return (
        f"Install driver {_DRIVERS[builds[0].cuda]} or later from https://www.nvidia.com/drivers "
        "(on Ubuntu, run: sudo ubuntu-drivers install), and restart"
    )


def problem(index: int = 0) -> str | None:
    """None if torch can use this card, or if there is no such card."""
    works = index < usable()
    if works and (torch.version.hip or _has_kernels(torch.cuda.get_device_capability(index))):
        return None
    driver = _driver()
    if driver and driver.cuInit(0) in _DRIVER_MISMATCH:
        return (
            "NVIDIA's driver does not match its kernel module, as happens after an update. "
            "Restart the machine"
        )
    card = _card(driver, index) if driver else None
    if card is None:
        return None
    found, this = f"this machine has a GPU ({card.name}), but", f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{found} {this} was built without CUDA. {_remedy(card)}"
    if card.cuda[0] < int(torch.version.cuda.split(".")[0]):
        return (
            f"{found} its driver is too old for {this}: the driver runs CUDA {card.cuda[0]}.{card.cuda[1]}, "
            f"and this torch needs CUDA {torch.version.cuda}. {_remedy(card)}"
        )
    if works:
        major, minor = card.capability
        return f"{found} {this} has no kernels for its compute capability, {major}.{minor}. {_remedy(card)}"
    return f"{found} {this} cannot start it: {_start_error()}"
