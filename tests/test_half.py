"""Half precision on hardware that lacks it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from relfast.engine import accelerate, half
from relfast.system import hardware
from relfast.system.size import Size
from tests.helpers import advance, assert_near, disturbed, tiny_step

FAST = {"arch": "dcgan", "critic_norm": "none", "critic_bias": "on", "optimiser": "muon"}
RECIPES = [
    {},
    FAST | {"micro_batch": 2},
    {"arch": "dcgan", "critic_norm": "batch"},
    {"arch": "resnet", "critic_norm": "none", "updates": "one-pass", "classes": 3, "augment": "all"},
]


@pytest.fixture(autouse=True)
def _an_old_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)


class Products(TorchDispatchMode):
    """The dtypes of the operations that torch counts as arithmetic."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in flop_registry:
            self.dtypes.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


def dtypes_of(step):
    with Products() as products:
        advance(step, [0])
    return products.dtypes


@pytest.mark.parametrize("settings", RECIPES, ids=str)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_no_product_is_left_to_torchs_slow_fallback(settings, precision):
    assert dtypes_of(tiny_step(**settings, precision=precision)) == {torch.float32}


def test_hardware_that_has_bfloat16_uses_it(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    assert torch.bfloat16 in dtypes_of(tiny_step(**FAST, precision="bf16"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_product_is_rounded_once_and_other_dtypes_are_left_alone(dtype):
    # Eighths, so that float32 holds each sum exactly.
    x = torch.randint(-99, 99, (8, 64), generator=torch.Generator().manual_seed(0)).to(dtype) / 8 + 1e-12
    product = half.adapted(torch.mm, torch.bfloat16, torch.device("cpu"))(x, x.T)
    torch.testing.assert_close(product, (x.double() @ x.double().T).to(dtype), rtol=0, atol=0)


def test_a_compiled_step_is_emulated_too():
    small = {"size": Size(16, 16), "generator_norm": "none", "updates": "one-pass"}  # Few kernels to compile.
    eager, compiled = (disturbed(tiny_step(**FAST, **small, precision="bf16")) for _ in range(2))
    assert accelerate.prepare(compiled, compiles=True)[1]  # Its rounding raises no false alarm.
    with torch.profiler.profile(record_shapes=True) as profile:
        advance(compiled, [0])
    products = [x for x in profile.events() if x.name in ("aten::convolution", "aten::convolution_backward")]
    assert {x.input_dtypes[0] for x in products} == {"float"}
    advance(eager, [0])
    assert_near(compiled.critic.gradient, eager.critic.gradient, 0.1)
