"""One sitting of a run: from its folder to the loop."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

import torch

from relfast.engine import accelerate
from relfast.engine.step import Step
from relfast.losses.names import CustomLoss
from relfast.models.sampler import Sampler
from relfast.runs import fine_tuning
from relfast.runs.checkpoints import Progress, Save
from relfast.runs.folder import RunFolder
from relfast.runs.log import Line
from relfast.runs.loop import Loop
from relfast.runs.plan import Plan
from relfast.runs.recorder import Recorder
from relfast.runs.scoring import Scorer
from relfast.system import atomic, hardware
from relfast.system.errors import UserError
from relfast.system.world import World


class Outcome(NamedTuple):
    progress: Progress
    steps_taken: int
    scored: list[Line]
    sampler: Sampler
    signal: int | None


def _claim(plan: Plan, folder: RunFolder, step: Step, held: contextlib.ExitStack) -> Save | None:
    """Lock the folder, and get it ready to go on from its last save. Nothing changes if it cannot."""
    held.enter_context(folder.locked())
    if folder.read() != plan.continues:
        raise UserError(f"another run has just used {folder.path}. Try again, or choose a new --out")
    save = folder.last_save()
    if save and {name: x.shape for name, x in save.state.items()} != {
        name: x.shape for name, x in step.state().items()
    }:
        raise UserError(f"the checkpoint in {folder.path} does not fit the networks in its config.json")
    folder.write(plan.config, plan.images.fingerprint)
    for partial in folder.path.glob(f"*/{'[0-9]' * 7}.*{atomic.PARTIAL}"):
        partial.unlink()
    for path in save.damaged if save else ():
        # Under its own name it would count as the newest, and a good one would be pruned for it.
        path.replace(path.with_suffix(".damaged"))
        print(f"{path} is damaged, so the run goes on from the checkpoint before it.", flush=True)
    return save


def _restore(plan: Plan, folder: RunFolder, step: Step, held: contextlib.ExitStack) -> Progress:
    """Only the first rank reads, so the machines need not share a disk."""
    source = plan.config.init_from
    if source and step.world.from_first(lambda: not folder.checkpoints.newest_first()):
        origin = step.world.from_first(lambda: fine_tuning.read(Path(source)))
        classes = list(plan.images.classes)
        step.start_from(fine_tuning.starting_weights(origin, plan.config, classes, step.state()))
    if save := step.world.from_first(lambda: _claim(plan, folder, step, held)):
        step.load(save.state)
        return save.progress
    return Progress()


def train(
    plan: Plan, folder: RunFolder, world: World, started: float, custom_loss: CustomLoss | None
) -> Outcome:
    config, device = plan.config, torch.device(plan.config.device)
    hardware.prepare(device)
    step = Step(
        config,
        plan.images,
        device,
        loader=config.loader,
        micro_batch=config.micro_batch,
        world=world,
        custom_loss=custom_loss,
    )
    scorer = Scorer(config, step, plan.images, plan.metric)
    with contextlib.ExitStack() as held:
        progress = _restore(plan, folder, step, held)
        first = progress.step
        recorder = (
            Recorder(config, folder, step, plan.images, scorer.sampler, first) if world.is_first else None
        )
        loop = Loop(config, step, scorer, recorder, progress, started)
        compiles = config.compile == "on" and not loop.finished()
        take_step, compiled = accelerate.prepare(step, compiles)
        if compiles and not compiled and world.is_first:
            folder.write(dataclasses.replace(config, compile="off"), plan.images.fingerprint)
        signal = loop.run(take_step)
    scored = recorder.log.scored.lines if recorder else []
    return Outcome(progress, progress.step - first, scored, scorer.sampler(progress.step), signal)
