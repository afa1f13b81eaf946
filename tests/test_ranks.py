"""Several ranks, and micro-batches, against one process with the whole batch."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import timm
import torch
from safetensors.torch import save_file

from relfast import train
from relfast.engine import accelerate, compiling, micro_batches
from relfast.system import world
from relfast.system.size import Size
from tests.helpers import RUN, TINY_FLAGS, advance, assert_near, assert_same_run, losses, tiny_step

BASE = {"arch": "dcgan", "generator_norm": "none", "critic_bias": "on", "size": Size(16, 16), "batch_size": 8}
CASES = [
    BASE | {"loss": loss + penalty, "updates": updates}
    for loss, penalty, updates in itertools.product(
        ["rasgan", "rsgan"], ["", "-gp", "-r1", "-r1r2"], ["alternating", "one-pass"]
    )
]
CASES += [
    BASE | {"classes": 3, "augment": "all", "flip": "on", "optimiser": "muon"},
    BASE | {"pack": 2, "activation": "tanh", "loss": "hinge-gp"},
]
REPOSITORY = Path(__file__).parents[1]


def broken_compiler(function, example):
    def call(*inputs):
        function(*inputs)
        function(*inputs)  # One exchange more than the other rank makes.
        raise AssertionError

    return call


def after_two_steps(compiled=False, broken=False, **settings):
    step = tiny_step(dtype=torch.float64, **settings)
    if compiled:
        assert accelerate.prepare(step, compiles=True)[1]
    if broken:
        compiler = broken_compiler if step.world.rank else lambda function, example: function
        with mock.patch.object(compiling, "compiled", compiler):
            assert accelerate.checked(step, True).problems["torch.compile"] == "AssertionError (on rank 1)"
    advance(step, range(2))
    return step.state()


def assert_same_update(state, settings):
    for name, expected in after_two_steps(**settings).items():
        assert_near(state[name], expected, 1e-6 if name == "history" else 1e-8)


@pytest.mark.parametrize("settings", CASES, ids=lambda case: str(list(case.values())[len(BASE) :]))
def test_two_micro_batches_give_the_whole_batchs_update(settings):
    assert_same_update(after_two_steps(**settings, micro_batch=4), settings)


def test_micro_batches_are_equal_and_no_larger_than_asked():
    assert [micro_batches.count(32, most) for most in (None, 64, 32, 16, 10, 1)] == [1, 1, 1, 2, 4, 32]


def torchrun(*arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    }
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finished(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output


VARIANTS = [*((case, {}) for case in CASES), (CASES[3], {"micro_batch": 2}), (CASES[3], {"compiled": True})]
VARIANTS.append((CASES[3], {"broken": True}))


def test_two_ranks_give_the_whole_batchs_update_and_hold_equal_weights():
    finished(torchrun("-m", "tests.test_ranks"))
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for state, (settings, _) in zip(first[:-1], VARIANTS, strict=True):
        assert_same_update(state, settings)


def test_fit_trains_own_networks_on_two_ranks_and_continues_them():
    Path("mine.py").write_text(
        "import os, torch\n"
        "from tests.own_networks import fit, pair\n"
        "rank = int(os.environ['RANK'])\n"
        "for out, steps in (('whole', 4), ('run', 2), ('run', 4)):\n"
        "    run = fit(**pair(seed=rank), out=out, steps=steps, eval_every=2, batch_size=8)\n"
        "torch.save(dict(run.critic.named_parameters()), f'rank{rank}.pt')\n"
    )
    finished(torchrun("mine.py"))
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)
    assert_same_run(RUN, "whole")


def when_saved(process, step):
    while not any(int(path.stem) >= step for path in RUN.glob("checkpoints/*.safetensors")):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)
    return sorted(psutil.Process(process.pid).children(), key=lambda child: child.environ()["RANK"])


def test_a_run_on_two_ranks_survives_the_death_of_one_and_a_signal_to_one(data):
    flags = [
        "-m",
        "relfast.train",
        *TINY_FLAGS,
        "--data=data.npz",
        "--steps=100",
        "--checkpoint-every=10",
        "--log-every=5",
    ]
    process = torchrun(*flags, "--out=run")
    ranks = when_saved(process, 10)
    ranks[1].kill()
    process.communicate(timeout=60)
    assert process.returncode != 0
    assert not any(rank.is_running() for rank in ranks)

    process = torchrun(*flags, "--out=run")
    when_saved(process, 30)[1].send_signal(signal.SIGTERM)
    output = process.communicate(timeout=60)[0]
    assert output.count("Continue: torchrun --nproc-per-node 2 -m relfast.train --out") == 1

    finished(torchrun(*flags, "--out=run"))
    finished(torchrun(*flags, "--out=whole"))
    assert_same_run(RUN, "whole")
    assert train.main(["--out=run", "--steps=102"]) == 0


def test_ranks_share_the_data_and_the_scoring(data):
    save_file(timm.create_model("test_resnet.r160_in1k").state_dict(), "weights.safetensors")
    flags = [
        *TINY_FLAGS,
        "--data=data.npz",
        "--metric=fd:test_resnet.r160_in1k",
        "--metric-weights=weights.safetensors",
    ]
    flags += ["--steps=2", "--size=64", "--eval-samples=100", "--generator-norm=none", "--loader=cache"]
    finished(torchrun("-m", "relfast.train", *flags))
    (run,) = Path("runs").iterdir()
    for cached in Path("cache/relfast/statistics").iterdir():
        cached.unlink()
    train.main([*flags, "--out=alone"])
    for ours, alone in zip(losses(run), losses(Path("alone")), strict=True):
        np.testing.assert_allclose(
            [ours["score"], ours["loss_d"]], [alone["score"], alone["loss_d"]], rtol=2e-3
        )


if __name__ == "__main__":
    with world.join() as ranks:
        states = [after_two_steps(**settings, **how, world=ranks) for settings, how in VARIANTS]
        # Batch norm sees only a rank's own samples, and still the weights must stay equal.
        states.append(after_two_steps(critic_norm="batch", world=ranks))
        torch.save(
            [{name: x.clone() for name, x in state.items()} for state in states], f"rank{ranks.rank}.pt"
        )
