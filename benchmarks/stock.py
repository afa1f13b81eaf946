"""The stronger baseline: the stock trainer with every switch that PyTorch offers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from relfast.engine.accelerate import capture
from relfast.recipes.config import Recipe
from relfast.stock.trainer import Stock

MODES = ["", ", in a graph"] if torch.cuda.is_available() else [""]


def tuned(recipe: Recipe, images: np.ndarray, device: torch.device, compiled: bool) -> Callable[[], None]:
    """`Stock` with channels-last, fused Adam, autocast, torch.compile where it can be, and a CUDA graph."""
    stock = Stock(recipe, images, device, fused=True)
    for network in (stock.generator, stock.critic):
        network.to(memory_format=torch.channels_last)
    stock.images = stock.images.contiguous(memory_format=torch.channels_last)

    def autocast(network: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return torch.autocast(device.type, torch.bfloat16, recipe.precision == "bf16", cache_enabled=False)(
            network
        )

    stock.judge_twice = autocast(stock.critic)
    if compiled:
        torch.compiler.reset()  # Every Sequential shares one entry in the compiler's small cache.
    stock.generate, stock.judge = (
        autocast(torch.compile(network, dynamic=False) if compiled else network)
        for network in (stock.generator, stock.critic)
    )
    if device.type != "cuda":
        return stock
    return graphed(stock)


def graphed(function: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    capture(graph, function, lambda _: None)

    def replay(owner: object = function) -> None:  # The default keeps the graph's tensors alive.
        graph.replay()

    return replay
