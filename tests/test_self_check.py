"""What fails before step 1, or disagrees with plain PyTorch, is left out, and the run is as it would be."""

import pytest
import torch

from relfast import info
from relfast.engine import accelerate, compiling, self_check
from relfast.losses.twice import map_tensors
from relfast.ops import extension
from relfast.system.size import Size
from tests.helpers import advance, snapshot, tiny_step

FAST = {"arch": "dcgan", "size": Size(16, 16), "critic_norm": "none", "optimiser": "muon", "average": 0.1}
FAST |= {"beta1": 0.0, "warm_up": 100, "augment": "all"}


@pytest.fixture(autouse=True)
def _kernels_come_back(monkeypatch):
    monkeypatch.setattr(extension, "_available", {})


def use_graph(monkeypatch, captured):
    monkeypatch.setattr(accelerate, "has_graphs", lambda device: True)
    monkeypatch.setattr(accelerate, "captured", captured)


def use_compiler(monkeypatch, compiled):
    monkeypatch.setattr(compiling, "compiled", lambda function, example: compiled(function))


def prepared_lines(caplog, compiles=False, first=0, **settings):
    """The warnings of a run that is prepared at step `first`. It must then equal an eager run exactly."""
    step, eager = tiny_step(**FAST | settings), tiny_step(**FAST | settings)
    before = snapshot(step)
    take_step, compiled = accelerate.prepare(step, compiles)
    torch.testing.assert_close(step.state(), before, rtol=0, atol=0)
    assert compiled == (compiles and "torch.compile" not in caplog.text)
    for number in (first, first + 1):
        take_step(number)
    advance(eager, [first, first + 1])
    torch.testing.assert_close(step.state(), eager.state(), rtol=0, atol=0)
    assert not any("\n" in line for line in caplog.messages)
    return caplog.messages


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_right_step_is_kept_in_silence(monkeypatch, caplog, precision):
    use_graph(monkeypatch, lambda step: lambda: step())
    use_compiler(monkeypatch, lambda function: function)
    assert prepared_lines(caplog, compiles=True, precision=precision) == []
    assert extension.available("cpu")


@pytest.mark.parametrize("op", ["loss", "loss_backward", "norm_penalty", "norm_penalty_backward"])
@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_kernel_is_left_out(monkeypatch, caplog, op, factor):
    right = getattr(extension, op)

    def wrong(*arguments):
        result = right(*arguments)
        (result[0] if isinstance(result, tuple) else result).mul_(factor)
        return result

    monkeypatch.setattr(extension, op, wrong)
    (line,) = prepared_lines(caplog)
    assert "without the fused kernels" in line
    assert not extension.available("cpu")


def does_nothing(step):
    return lambda: None


def keeps_its_batch(step):
    step.seek(0)
    batches = [type(batch)(*(x if x is None else x.clone() for x in batch)) for batch in step.batches.draw()]
    return replay_with(step, step.batches, "draw", lambda: batches)


def keeps_its_learning_rate(step):
    step.seek(2)
    row = step.schedule.next()
    return replay_with(step, step.schedule, "next", lambda: row)


def is_right_only_once(step):
    launches = iter([step])
    return lambda: next(launches, lambda: None)()


def replay_with(step, owner, name, frozen):
    def replay():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, frozen)
            step()

    return replay


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "stale", [does_nothing, keeps_its_batch, keeps_its_learning_rate, is_right_only_once]
)
def test_a_stale_replay_is_left_out(monkeypatch, caplog, stale, precision):
    use_graph(monkeypatch, stale)
    # The run goes on just after the checked step, whose rows the stale replay never took.
    (line,) = prepared_lines(caplog, first=self_check._CHECKED_STEP + 1, precision=precision)
    assert "without a CUDA graph: it disagrees with an eager step" in line


def test_a_failed_capture_is_left_out_and_the_compiled_step_stays(monkeypatch, caplog):
    def captured(step):
        advance(step, range(3))
        raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing\nMore.")

    use_graph(monkeypatch, captured)
    use_compiler(monkeypatch, lambda function: function)
    (line,) = prepared_lines(caplog, compiles=True)
    assert "without a CUDA graph: AcceleratorError: CUDA error: operation not permitted" in line


@pytest.mark.parametrize("error", [AssertionError(), KeyError("buf3"), RuntimeError("Triton Error\nMore.")])
def test_any_failure_of_the_compiler_costs_speed_and_not_the_run(monkeypatch, caplog, error):
    def compile(*arguments, **options):
        raise error

    monkeypatch.setattr(torch, "compile", compile)
    (line,) = prepared_lines(caplog, compiles=True)
    assert f"without torch.compile: {type(error).__name__}" in line


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_compiled_step_with_wrong_gradients_is_left_out(monkeypatch, caplog, precision):
    def compiled(function):
        def wrong(*inputs):
            result = function(*inputs)
            return result._replace(critic=map_tensors(lambda x: x.flip(0) if x.ndim else x, result.critic))

        return wrong

    use_compiler(monkeypatch, compiled)
    (line,) = prepared_lines(caplog, compiles=True, precision=precision)
    assert "without torch.compile: it disagrees with an eager step" in line


def test_a_scale_that_overflows_does_not_blind_the_check():
    step = tiny_step(**FAST, precision="fp16")
    step.critic.loss_scale.fill_(2**22)
    with step.rehearsal():
        advance(step, [0])
        assert step.skipped()
    assert "critic's update" in self_check.EagerStep(step).limits


def checked_rows(monkeypatch, capsys):
    monkeypatch.setattr("relfast.cli.checkup._SECONDS_A_ROUND", 1e-4)
    monkeypatch.setattr("relfast.cli.checkup._STEPS_AT_ONCE", 1)
    status = info.main(["--check", "--device=cpu"])
    lines = filter(None, capsys.readouterr().out.splitlines())
    return status, {name: value.strip() for name, value in (line.split(": ", 1) for line in lines)}


def test_info_checks_a_machine_that_has_no_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, rows = checked_rows(monkeypatch, capsys)
    assert (status, rows["the fused kernels"]) == (0, "passed")
    assert rows["torch.compile"].startswith("not tried")
    stock, ours = (float(rows[name].split()[0]) for name in ("stock PyTorch", "relfast's step"))
    assert float(rows["relfast's step"].split()[-3].rstrip("x")) == pytest.approx(stock / ours, abs=0.06)


def test_info_reports_a_failed_check_in_its_table_and_its_status(monkeypatch, capsys):
    use_compiler(monkeypatch, lambda function: 1 / 0)
    status, rows = checked_rows(monkeypatch, capsys)
    assert (status, rows["torch.compile"]) == (1, "FAILED: ZeroDivisionError: division by zero")
