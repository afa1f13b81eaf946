"""Lets a CUDA graph run independent operations at once.

A capture of one stream is a chain, and most of a small GAN's kernels fill only a corner of the GPU. Here
each operation goes to one of several streams, and waits only for those whose memory it shares.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Done(NamedTuple):
    stream: int
    depth: int  # The longest chain of operations that ends with this one.
    event: Any


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[number] if number < len(args) else kwargs.get(argument.name)
        for number, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


class Branches(TorchDispatchMode):
    """For work whose every kernel goes through torch's dispatcher, and declares what it writes.

    No memory is freed while this lives, as another stream might still be using it.
    """

    def __init__(self, streams: Sequence[Any], using: Callable[[Any], Any] = torch.cuda.stream) -> None:
        super().__init__()
        self._streams, self._using, self._depths = streams, using, [0] * len(streams)
        self._held: dict[int, torch.UntypedStorage] = {}
        self._writer: dict[int, _Done] = {}
        self._readers: dict[int, list[_Done]] = {}

    def _addresses(self, tree: Any) -> set[int]:
        storages = (x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor))
        found = {storage.data_ptr(): storage for storage in storages if storage.nbytes()}
        self._held |= found
        return set(found)

    def _stream_after(self, needs: list[_Done]) -> int:
        """The one that can start soonest. Next best is one that saves a wait, and then the least idle."""
        ready = max((each.depth for each in needs), default=0)
        ends = {each.stream for each in needs if each.depth == self._depths[each.stream]}
        return min(
            range(len(self._streams)),
            key=lambda n: (max(ready, self._depths[n]), n not in ends, -self._depths[n]),
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        reads, writes = self._addresses((args, kwargs)), self._addresses(_written(op, args, kwargs))
        needs = [self._writer[address] for address in reads if address in self._writer]
        needs += [reader for address in writes for reader in self._readers.pop(address, ())]
        number = self._stream_after(needs)
        stream = self._streams[number]
        for each in needs:
            if each.stream != number:
                stream.wait_event(each.event)
        with self._using(stream):
            result = op(*args, **kwargs)
        self._depths[number] = 1 + max([self._depths[number], *(each.depth for each in needs)])
        done = _Done(number, self._depths[number], stream.record_event())
        self._writer |= dict.fromkeys(writes | (self._addresses(result) - reads), done)
        for address in reads - writes:
            self._readers.setdefault(address, []).append(done)
        return result

    @property
    def bytes_held(self) -> int:
        return sum(storage.nbytes() for storage in self._held.values())


def branched(work: Callable[[], object], count: int) -> None:
    """Runs `work` on this many streams, which start from the current one and end in it."""
    current, streams = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in range(count)]
    for stream in streams:
        stream.wait_stream(current)
    mode = Branches(streams)
    try:
        with mode:
            work()
    finally:
        for stream in streams:
            current.wait_stream(stream)
