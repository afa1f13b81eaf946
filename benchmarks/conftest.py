"""Times contestants in turn, so that a drift in the machine's speed falls on all alike."""

import statistics
import time

import pytest
import torch

from benchmarks import report
from relfast.system import hardware

RESULTS = []
WARM_UP_ROUNDS = 5
# What runs without --full or -k, in this order: the starts of the cases' names.
QUICK = [
    "test_default_step[32-auto",
    "test_default_step[128-auto",
    *(f"test_critic_loss[r1r2-{name}-large-fp32" for name in ("residual", "u-net")),
    "test_discriminator_loss[rasgan-32-",
    "test_discriminator_loss[rasgan-1000000-",
    "test_norm_penalty[64-",
    "test_augmentation[32-",
    "test_optimiser",
    "test_convolution[16-128-",
]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every case, and not only a few of each kind")


def pytest_configure(config):
    # The trainer does this for itself. The baselines get it too.
    hardware.prepare(hardware.choose_device("auto"))


def _is_quick(config):
    return not (config.getoption("--full", default=False) or config.option.keyword)


def pytest_collection_modifyitems(config, items):
    quick = [item for start in QUICK for item in items if item.name.startswith(start)]
    others = [item for item in items if item not in quick]
    if quick and _is_quick(config):
        config.hook.pytest_deselected(items=others)
        others = []
    items[:] = quick + others


@pytest.fixture
def is_quick(request):
    return _is_quick(request.config)


@pytest.fixture
def device():
    return hardware.choose_device("auto")


@pytest.fixture
def race(benchmark, device, capsys):
    """race(table, case, contestants): the first contestant is ours."""

    def timed(function, calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    def run(table, case, contestants, seconds=1.0, **facts):
        # In turn here too: the heap that they share takes a few rounds to stop growing.
        first = [[timed(function, 1) for function in contestants.values()] for _ in range(WARM_UP_ROUNDS)]
        once = [min(times) for times in zip(*first, strict=True)]
        calls = max(1, int(0.01 / once[0]))
        rounds = max(3, int(seconds / (calls * sum(once))))
        (_, ours), *others = contestants.items()
        times = {name: [] for name in contestants}

        def rivals():
            for name, function in others:
                times[name].append(timed(function, calls))

        benchmark.group = table
        benchmark.pedantic(lambda: times["relfast"].append(timed(ours, calls)), setup=rivals, rounds=rounds)
        medians = {name: statistics.median(values) for name, values in times.items()}
        benchmark.extra_info.update(seconds_a_call=medians, calls_a_round=calls, **facts)
        RESULTS.append(report.Result(table, case, medians, **facts))
        with capsys.disabled():
            print(f"\n{report.line(RESULTS[-1], device)}", end=" ")

    return run


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    if RESULTS:
        terminalreporter.write_line(report.tables(RESULTS, hardware.choose_device("auto")))
