import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from relfast.data.loaders import has_dali

os.environ["RELFAST_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = os.devnull  # The default recipe depends on which weights are cached.
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers, and the commands that they start, have a core each.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "dali" in item.name and not has_dali():
        pytest.skip("needs DALI, which is for Linux alone")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _without_curves(request, monkeypatch):
    """Drawing them would take most of a tiny run's time."""
    if not request.node.get_closest_marker("curves"):
        monkeypatch.setattr("relfast.runs.recorder.Recorder._draw_curves", lambda self: None)


@pytest.fixture
def data(_isolated):
    images = np.random.default_rng(0).integers(0, 256, (30, 16, 16, 3), dtype=np.uint8)
    np.savez("data.npz", images=images, labels=np.array(["cat", "cat", "dog"] * 10))
    return images
