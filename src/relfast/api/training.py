"""`relfast.fit`."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from relfast.api import calling
from relfast.losses.names import CustomLoss
from relfast.recipes.config import CUSTOM
from relfast.recipes.own import Own
from relfast.runs import plan, report, session
from relfast.runs.folder import RunFolder
from relfast.runs.run import Callback, Run
from relfast.system import modules, seeding, world
from relfast.system.errors import UserError


@contextlib.contextmanager
def _borrowed(module: nn.Module | None) -> Iterator[None]:
    """In training mode. Afterwards it has its trained weights, in the mode and the layout that it came in."""
    if module is None:
        yield
        return
    modes = {layer: layer.training for layer in module.modules()}
    contiguous = [x for x in (*module.parameters(), *module.buffers()) if x.is_contiguous()]
    if not module.training:  # Otherwise the layers that the caller has put in evaluation mode stay so.
        module.train()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
        for tensor in contiguous:
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def fit(
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    generator: nn.Module | None = None,
    critic: nn.Module | None = None,
    features: nn.Module | None = None,
    custom_loss: CustomLoss | None = None,
    critic_terms: Mapping[str, Callable[[Any, Any], Tensor]] | None = None,
    generator_terms: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
    callback: Callback | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Run:
    """Train a GAN, or continue the run in `out`. Every flag of `relfast train` is a keyword.

    Args:
        data: A path, a tensor or array, or a map-style Dataset of images or of tuples that start with one.
            By default it is the demo set, or the data of the run that is continued.
        generator: Maps N×noise to N×C×H×W in [−1, 1], and also takes labels in a conditional run.
        critic: Maps those images, and any labels, to logits with N first, or to a list of them.
        features: A frozen stage before the critic. It gives a tensor or a list, which the critic is given.
        critic_terms: Named functions of the real and the fake logits, which are added to the critic's loss.
        generator_terms: Named functions of the generated images, which are added to the generator's.
        callback: Called with each line of the log and the run. Returning False stops the run, with a save.
        dry_run: Checks everything and trains nothing. The run has only its `config`.
    """
    started = time.monotonic()
    generator, critic, features = map(modules.unwrapped, (generator, critic, features))
    if isinstance(settings.get("loss"), CustomLoss):
        custom_loss, settings["loss"] = settings["loss"], CUSTOM
    with calling.as_a_guest(), world.join() as ranks, contextlib.ExitStack() as borrowed:
        if callback is not None and not callable(callback):
            raise UserError(f"callback must be a function of a line and a run, not {callback!r}")
        flags = calling.flags(settings) | ({} if data is None else {"data": data})
        own = Own(
            generator=generator,
            critic=critic,
            features=modules.frozen_copy(features) if isinstance(features, nn.Module) else features,
            loss=custom_loss,
            critic_terms=critic_terms or {},
            generator_terms=generator_terms or {},
        )
        folder = None if out is None else RunFolder(Path(os.path.expanduser(out)))
        for module in (generator, critic):
            borrowed.enter_context(_borrowed(module))
        planned = plan.make(flags, folder, ranks, dry_run, own)
        if dry_run:
            print(report.preview(planned, flags, folder, ranks.size))
            return Run.unstarted(planned.config, folder)
        with seeding.preserved(torch.device(planned.config.device)):
            run = session.train(planned, flags, folder, ranks, started, callback=callback, from_fit=True)
    if run.signal:
        signal.raise_signal(run.signal)  # The run is saved, and the signal was meant for the caller too.
    return run
