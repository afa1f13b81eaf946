"""Compiles a function that differentiates.

torch.compile refuses code that reads or differentiates autograd's graph. A trace of that code is a flat list
of operations, backward passes included, and it takes that whole.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten, tree_unflatten


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if leaf is not None]


def _filler(like: Any) -> Callable[[Any], Any]:
    """The inverse of `_tensors`, for trees that have this one's form."""
    leaves, form = tree_flatten(like)
    present = [leaf is not None for leaf in leaves]

    def fill(tensors: Any) -> Any:
        stream = iter(tensors)
        return tree_unflatten([next(stream) if there else None for there in present], form)

    return fill


def _name(node: Any) -> str:
    return node.target.overloadpacket.__name__


def _reads_no_values(node: Any) -> bool:
    """Whether a random operation needs at most a tensor's shape, as `randn_like` and `normal_` do."""
    inputs = node.all_input_nodes
    return not inputs or (inputs == [node.args[0]] and _name(node).endswith(("_like", "_")))


def _draw(op: Any, like: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if like is not None:
        args = (torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device), *args)
    return op(*args, **kwargs)


def _take_out_draws(graph: fx.Graph) -> list[Callable[[], Tensor]]:
    """Turns the graph's random numbers into further inputs, and returns what draws each.

    Inductor would fill them in an order of its own, and a compiled step could then not be checked against
    an eager one.
    """
    seeded = torch.Tag.nondeterministic_seeded
    nodes = [node for node in graph.nodes if seeded in getattr(node.target, "tags", ())]
    if not all(map(_reads_no_values, nodes)):
        return []  # They must all stay in their order.
    draws: list[Callable[[], Tensor]] = []
    for node in nodes:
        like = node.args[0].meta["val"] if node.all_input_nodes else None
        draws.append(partial(_draw, node.target, like, node.args[like is not None :], dict(node.kwargs)))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            drawn = graph.placeholder(f"drawn_{len(draws)}")
        if _name(node).endswith("_"):
            with graph.inserting_before(node):
                drawn = graph.call_function(torch.ops.aten.copy_.default, (node.args[0], drawn))
        node.replace_all_uses_with(drawn)
        graph.erase_node(node)
    return draws


def compiled(function: Callable[..., Any], example: tuple[Any, ...]) -> Callable[..., Any]:
    """For inputs like the example, which are trees of tensors."""
    from torch.fx.experimental.proxy_tensor import make_fx

    fillers = [_filler(example)]

    def flat(*tensors: Tensor) -> list[Tensor]:
        result = function(*fillers[0](tensors))
        fillers.append(_filler(result))
        return _tensors(result)

    traced = make_fx(flat)(*_tensors(example))
    traced.graph.set_codegen(fx.graph.CodeGen())  # Plain arguments, so that more can be added.
    draws = _take_out_draws(traced.graph)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    fast = torch.compile(traced, fullgraph=True, dynamic=False, options={"fallback_random": True})
    return lambda *inputs: fillers[1](fast(*_tensors(inputs), *(draw() for draw in draws)))
