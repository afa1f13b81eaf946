"""What relfast makes of each kind of NVIDIA card, from stand-ins for the driver and for torch.cuda."""

import dataclasses
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from relfast import info, train
from relfast.engine import muon
from relfast.models.architecture import Architecture
from relfast.models.sampler import Sampler
from relfast.ops import extension
from relfast.recipes import costs, presets, score_costs
from relfast.recipes.config import Config
from relfast.scores.metric import Generated
from relfast.scores.network import Network
from relfast.system import cards, hardware
from relfast.system.errors import UserError
from relfast.system.size import Size
from relfast.system.world import World
from tests.helpers import error_of

GPU = torch.device("cuda", 0)
# Each card's compute capability, multiprocessors and gigabytes.
CARDS = {
    "Tesla K80": ((3, 7), 13, 12),
    "Tesla P100-PCIE-16GB": ((6, 0), 56, 16),
    "Tesla V100-SXM2-16GB": ((7, 0), 80, 16),
    "Tesla T4": ((7, 5), 40, 16),
    "NVIDIA GeForce RTX 2060": ((7, 5), 30, 6),
    "NVIDIA GeForce GTX 1660 Ti": ((7, 5), 24, 6),
    "NVIDIA GeForce MX450": ((7, 5), 14, 2),
    "Quadro T1000": ((7, 5), 14, 4),
    "NVIDIA GeForce RTX 4090": ((8, 9), 128, 24),
    "NVIDIA H100 80GB HBM3": ((9, 0), 132, 80),
    "NVIDIA GeForce RTX 5090": ((12, 0), 170, 32),
}
T4, H100 = "Tesla T4", "NVIDIA H100 80GB HBM3"
ARCHITECTURES = {
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
}


class Driver:
    """Answers as cuda.h says, with 0 for success."""

    def __init__(self, name, cuda, status):
        self.name, self.cuda, self.status = name, cuda, status

    def cuInit(self, flags):
        return self.status

    def cuDeviceGet(self, device, index):
        return 101 if index else 0

    def cuDeviceGetName(self, name, length, device):
        name.value = self.name.encode()

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = CARDS[self.name][0][attribute - 75]

    def cuDriverGetVersion(self, value):
        value._obj.value = self.cuda


@pytest.fixture
def machine(monkeypatch):
    def set_up(name, driver=13000, build="13.0", status=0):
        capability, multiprocessors, gigabytes = CARDS[name]
        starts = bool(build) and driver // 1000 >= float(build) // 1 and not status
        properties = SimpleNamespace(multi_processor_count=multiprocessors, total_memory=gigabytes * 10**9)

        def started(value):
            def ask(device=None):
                if not starts:
                    raise RuntimeError("CUDA cannot start")
                return value

            return ask

        answers = {
            "is_available": lambda: starts,
            "device_count": lambda: int(bool(build)),  # It asks NVML, which any driver answers.
            "get_arch_list": lambda: ARCHITECTURES[build].split(),
            "init": started(None),
            "get_device_capability": started(capability),
            "get_device_name": started(name),
            "get_device_properties": started(properties),
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, answer)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(cards, "_driver", lambda: Driver(name, driver, status))

    return set_up


def pip(tag):
    pins = [f"{name}=={version(name).partition('+')[0]}+{tag}" for name in ("torch", "torchvision")]
    return f"pip install {' '.join(pins)} --index-url https://download.pytorch.org/whl/{tag}"


@pytest.mark.parametrize(
    ("name", "driver", "build", "cause", "remedy"),
    [
        (T4, 12040, "13.0", "driver is too old", pip("cu126")),
        (T4, 11040, "12.6", "driver is too old", "Install driver 580"),
        ("NVIDIA GeForce RTX 5090", 12080, "13.0", "driver is too old", "Install driver 580"),
        ("Tesla P100-PCIE-16GB", 11040, "13.0", "driver is too old", "Install driver 525"),
        (T4, 13000, None, "built without CUDA", pip("cu130")),
        (T4, 12020, None, "built without CUDA", pip("cu126")),
        ("Tesla V100-SXM2-16GB", 13000, "13.0", "no kernels for its compute capability, 7.0", pip("cu126")),
        ("NVIDIA GeForce RTX 5090", 13000, "12.6", "no kernels", pip("cu130")),
        ("Tesla K80", 11040, "13.0", "driver is too old", "pytorch.org/get-started"),
    ],
)
def test_every_command_names_a_card_that_torch_cannot_use_and_the_remedy(
    machine, capsys, tmp_path, monkeypatch, name, driver, build, cause, remedy
):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.14.1"))
    machine(name, driver, build)
    texts = [error_of(train.main, flags, capsys) for flags in ([], ["--device=cuda"])]
    texts.append(error_of(info.main, ["--check"], capsys))
    assert info.main([]) == 0
    for text in [*texts, capsys.readouterr().out]:
        assert name in text
        assert cause in text
        assert remedy in text
    assert not (tmp_path / "runs").exists()
    assert hardware.choose_device("cpu").type == "cpu"


def test_a_torch_with_no_build_for_cuda_12_gives_way_to_the_last_that_had_one(machine, monkeypatch):
    machine(T4, driver=12040)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.15.0+cu132"))
    monkeypatch.setattr(cards, "version", lambda name: "99.0")
    assert "torch==2.14.1+cu126 torchvision==0.29.1+cu126" in cards.problem()
    machine(T4, build=None)
    assert "torch==99.0+cu132" in cards.problem()


def test_work_that_a_cpu_can_do_goes_on_there_with_one_line(machine, caplog):
    machine(T4, driver=12040)
    assert hardware.choose_device("auto", or_cpu=True).type == "cpu"
    (line,) = caplog.messages
    assert "driver is too old" in line


def test_a_driver_that_was_updated_needs_a_restart(machine):
    machine(T4, status=804)
    with pytest.raises(UserError, match="Restart the machine"):
        hardware.choose_device("auto")


def test_a_driver_with_no_visible_card_means_the_cpu(machine):
    machine(T4, status=100)
    assert hardware.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("name", "build", "precision"),
    [
        ("Tesla P100-PCIE-16GB", "12.6", "fp32"),
        ("Tesla V100-SXM2-16GB", "12.6", "fp16"),
        (T4, "13.0", "fp16"),
        ("NVIDIA GeForce RTX 2060", "13.0", "fp16"),
        ("NVIDIA GeForce GTX 1660 Ti", "13.0", "fp32"),
        ("NVIDIA GeForce MX450", "13.0", "fp32"),
        ("Quadro T1000", "13.0", "fp32"),
        ("NVIDIA GeForce RTX 4090", "13.0", "bf16"),
        (H100, "12.6", "bf16"),
    ],
)
def test_half_precision_is_chosen_where_there_are_tensor_cores(machine, name, build, precision):
    machine(name, build=build)
    assert hardware.choose_device("auto") == GPU
    assert hardware.auto_precision(GPU) == precision


def default_config(side=256, **changes):
    values = presets.fast(presets.Situation({}, GPU, Size(side, side), 50_000))
    return Config(**values | {"device": "cuda:0", "precision": hardware.auto_precision(GPU)} | changes)


def test_the_estimates_know_a_small_card_from_a_large_one(machine):
    seconds = {}
    for name in ("NVIDIA GeForce GTX 1660 Ti", T4, H100):
        machine(name)
        config = default_config()
        seconds[name] = np.array(
            [
                costs.Costs.of(config).step_seconds,
                score_costs.score_seconds(costs.Costs.of(config), None, 2048),
            ]
        )
    assert all(seconds["NVIDIA GeForce GTX 1660 Ti"] > seconds[T4])
    assert all(seconds[T4] > 4 * seconds[H100])


def test_the_estimates_count_muon_as_torch_does(machine):
    from torch.utils.flop_counter import FlopCounterMode

    for shape in ((6, 20), (20, 6)):
        with FlopCounterMode(display=False) as counter:
            muon.orthogonalise(torch.ones(1, *shape), 3)
        assert 3 * muon.flops(*shape) == counter.get_total_flops()
    machine(T4)
    config = default_config()
    assert (
        costs.Costs.of(config).step_seconds
        > 1.1 * costs.Costs.of(dataclasses.replace(config, optimiser="adam")).step_seconds
    )


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_compiling_is_not_chosen_without_a_compiler(machine, monkeypatch, device):
    machine(T4)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    config = default_config(device=device)
    assert costs.Costs.of(config).is_worth_compiling()
    monkeypatch.setenv("PATH", "")
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    assert not costs.Costs.of(config).is_worth_compiling()


def test_the_kernels_are_tried_on_the_gpu_that_is_in_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 512 * (index == 1))
    assert extension._device_in_use("cuda") == torch.device("cuda", 1)


class Means(Network):
    def __init__(self, device):
        self.device = device

    def load(self, weights):
        return ""

    def _features(self, images):
        return images.float().mean((2, 3))


@pytest.mark.parametrize(
    ("name", "side", "fewest", "most"),
    [(H100, 256, 128, 128), (H100, 512, 128, 128), (T4, 256, 64, 128), ("NVIDIA GeForce MX450", 1024, 1, 8)],
)
def test_a_feature_network_gets_large_batches_that_fit_its_card(machine, name, side, fewest, most):
    machine(name)
    images = torch.empty(300, 3, side, side, dtype=torch.uint8, device="meta")
    sizes = [len(batch) for batch in Means(GPU)._regrouped(images.split(Size(side, side).batch))]
    assert sum(sizes) == 300
    assert all(fewest <= size <= most for size in sizes[:-1])


@pytest.mark.parametrize("sizes", [[1] * 21, [3, 18], [21], [8, 8, 5], [7, 2, 12]], ids=str)
def test_regrouping_keeps_every_image_in_its_place(sizes):
    images = torch.randint(256, (21, 3, 4, 4), dtype=torch.uint8)
    features = list(Means(torch.device("cpu"))(images.split(sizes)))
    assert [len(batch) for batch in features] == [8, 8, 5]
    torch.testing.assert_close(torch.cat(features), images.float().mean((2, 3)))


@pytest.mark.parametrize(("name", "fewest", "most"), [(H100, 256, 512), (T4, 64, 128)])
def test_a_gpu_generates_large_batches_that_fit_it(machine, name, fewest, most):
    machine(name)
    sampler = SimpleNamespace(architecture=default_config(), device=GPU)
    assert fewest <= Sampler.batch.fget(sampler) <= most


def test_ranks_with_unlike_batches_generate_the_samplers_own_images(monkeypatch):
    sampler = Sampler(Architecture(size=Size(16, 16), generator_width=4, classes=3)).double()
    shares = []
    for rank, batch in enumerate([4, 100, 3]):
        monkeypatch.setattr(Sampler, "batch", batch)
        shares += Generated(sampler).batches(23, World(rank, 3))
    assert torch.equal(torch.cat(shares), sampler.sample(23, seed=1))
