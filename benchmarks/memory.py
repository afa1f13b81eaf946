"""Peak memory in tensors, on any device."""

import gc
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(make: Callable[[], Callable[[], None]], device: torch.device) -> int:
    """The most that is allocated at once while a trainer is made and takes two steps."""

    def work() -> None:
        step = make()
        step()
        step()

    gc.collect()  # An earlier trainer that was freed midway would lower the peak.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())
