"""The streams that a graph branches into, acted out on a CPU."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relfast.engine import branches
from tests.helpers import advance, disturbed, snapshot, tiny_step
from tests.test_accelerate import CRITICS, MOVING


class Stream:
    """A queue of operations, of events, which are lists that are filled when reached, and of waits."""

    def __init__(self):
        self.queue = []

    def record_event(self):
        self.queue.append(("record", event := []))
        return event

    def wait_event(self, event):
        self.queue.append(("wait", event))

    def advance(self):
        if not self.queue or self.queue[0] == ("wait", []):
            return False
        kind, item = self.queue.pop(0)
        if kind == "record":
            item.append(True)
        elif kind == "run":
            op, args, kwargs, result = item
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)
        return True


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.stream = None

    @contextlib.contextmanager
    def using(self, stream):
        self.stream = stream
        yield
        self.stream = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if self.stream:
            self.stream.queue.append(("run", (op, args, kwargs or {}, result)))
        return result


@torch.no_grad()
def replayed_out_of_order(step, first):
    """Records one step, and replays it as the next, with one stream always as far ahead as it may be."""
    streams, tape = [Stream() for _ in range(8)], Tape()
    step.seek(0)
    with tape, branches.Branches(streams, tape.using):
        step()
    assert sum(bool(stream.queue) for stream in streams) > 2
    step.seek(1)
    while any(stream.advance() for stream in streams[first:] + streams[:first][::-1]):
        pass
    assert not any(stream.queue for stream in streams)
    return snapshot(step)


def eager(settings):
    step = disturbed(tiny_step(**settings, **MOVING))
    advance(step, [0, 1])
    return step.state()


@pytest.mark.parametrize("settings", CRITICS, ids=str)
def test_any_order_that_the_streams_allow_gives_the_same_step(settings):
    for first in (0, 3, 7):
        state = replayed_out_of_order(disturbed(tiny_step(**settings, **MOVING)), first)
        torch.testing.assert_close(state, eager(settings), rtol=0, atol=0)


def test_a_write_that_is_overlooked_fails_that_comparison(monkeypatch):
    monkeypatch.setattr(branches, "_written", lambda *_: [])
    state = replayed_out_of_order(disturbed(tiny_step(**MOVING)), 7)
    with pytest.raises(AssertionError, match="not equal"):
        torch.testing.assert_close(state, eager({}), rtol=0, atol=0)
