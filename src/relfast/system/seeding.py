"""The process's own random streams, which users' networks and Datasets draw from."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

_CPU = torch.device("cpu")


def seed(key: list[int], device: torch.device = _CPU) -> None:
    """Seeds Python's, NumPy's and torch's. `torch.manual_seed` would touch every GPU."""
    value = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)


@contextlib.contextmanager
def preserved(device: torch.device = _CPU) -> Iterator[None]:
    """Afterwards, the streams are as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def seeded(key: list[int], device: torch.device = _CPU) -> Iterator[None]:
    with preserved(device):
        seed(key, device)
        yield


def positions() -> dict[str, object]:
    """A value for each of the CPU's streams that changes when it is drawn from."""
    _, numpy, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "Python": random.getstate(),
        "NumPy": (np.asarray(numpy).tobytes(), *rest),
    }
