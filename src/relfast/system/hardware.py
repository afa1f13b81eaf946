"""What the machine has, and how to get the most from it."""

import contextlib
import ctypes
import importlib.util
import logging
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator

import psutil
import torch

from relfast.system import cards
from relfast.system.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
# These have the TU116 or TU117 chip, whose compute capability is a T4's.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|MX ?\d{3}|\bT\d{3,4}\b|CMP 30HX")
_SCORING_SHARE = 1 / 8  # Of a device's memory. A run's own step keeps its memory meanwhile.


def devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(cards.usable()))]


def launched() -> bool:
    """Whether torchrun has started this process as one of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def cores() -> int:
    """Those that this process may use, which on a cluster are not all the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(name: str, or_cpu: bool = False) -> torch.device:
    """A card that torch cannot use is an error. With `or_cpu`, "auto" says so and takes the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)
    if not match:
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    index, count = int(os.environ["LOCAL_RANK"] if launched() else match[1] or 0), cards.usable()
    if problem := cards.problem(index if count else 0):
        if name != "auto" or not or_cpu:
            raise UserError(f"{problem} (or add --device cpu, to do without the GPU)")
        logging.getLogger("relfast").warning("relfast: using the CPU: %s", problem)
        return torch.device("cpu")
    if name == "auto" and not count:
        return torch.device("cpu")
    if launched() and index >= count > 0:
        raise UserError(f"torch sees {count} GPUs, and each rank needs its own. Lower --nproc-per-node")
    if index >= count:
        raise UserError(f"--device {name}: torch sees {count} GPUs. Try --device auto")
    return torch.device("cuda", index)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def has_tensor_cores(device: torch.device) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
        return False
    return not _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device))


def auto_precision(device: torch.device) -> str:
    if has_bfloat16(device):
        return "bf16"
    return "fp16" if has_tensor_cores(device) else "fp32"


def can_compile(device: torch.device) -> bool:
    """Whether the tools that torch.compile looks for are there."""
    if device.type == "cpu":
        default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        return bool(shutil.which(os.environ.get("CXX", default)))
    # Triton builds its launcher with a C compiler.
    has_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    is_new_enough = torch.cuda.get_device_capability(device) >= (7, 0)
    return bool(has_compiler and is_new_enough and importlib.util.find_spec("triton"))


def memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def scoring_batch(device: torch.device, bytes_each: int, most: int) -> int:
    """How many images fit in the memory that scoring may take."""
    return max(1, min(most, int(_SCORING_SHARE * memory(device) / bytes_each)))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} {'thread' if threads == 1 else 'threads'}"


def prepare(device: torch.device) -> None:
    """Set the process up for training on this device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        # By default cuBLAS may add up parts of a long product, such as Muon's, in half precision.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc gives large blocks back to the system, and every step faults them in again.
        _set_malloc(mapped_blocks=0, kept_bytes=2**31 - 1)


def _set_malloc(mapped_blocks: int, kept_bytes: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, mapped_blocks)
    libc.mallopt(_M_TRIM_THRESHOLD, kept_bytes)
    libc.malloc_trim(0)


@contextlib.contextmanager
def prepared(device: torch.device) -> Iterator[None]:
    """`prepare`, for a process that has other work afterwards."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = (
        cudnn.benchmark,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        try:
            prepare(device)
            yield
        finally:
            if device.type == "cuda":
                (
                    cudnn.benchmark,
                    matmul.allow_fp16_reduced_precision_reduction,
                    matmul.allow_bf16_reduced_precision_reduction,
                ) = before
            elif platform.libc_ver()[0] == "glibc":
                _set_malloc(
                    mapped_blocks=65536, kept_bytes=2**26
                )  # Its default, and the most it would adapt to.
