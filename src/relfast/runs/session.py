"""One sitting of a run: from its plan and its folder to the loop."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch
from torch import nn

from relfast import models
from relfast.data.prepare import shortened
from relfast.engine import accelerate, pace
from relfast.engine.step import Step
from relfast.recipes import schedule
from relfast.recipes.config import Config
from relfast.runs import fine_tuning, log, report
from relfast.runs.checkpoints import Progress, Save
from relfast.runs.folder import RunFolder
from relfast.runs.loop import Loop
from relfast.runs.plan import Plan
from relfast.runs.recorder import Recorder
from relfast.runs.run import Callback, Run
from relfast.runs.scoring import Scorer
from relfast.system import atomic, hardware, modules
from relfast.system.errors import UserError
from relfast.system.world import World

_LONGEST_NAME = 50  # Characters of the data's name in a new folder's.
_TIMING_SHARE, _LONGEST_TIMING = 0.01, 3.0  # Of --max-seconds, and in seconds.


def _new_folder(config: Config) -> Path:
    data = Path(config.data.strip("<>"))
    name = (data.name if data.is_dir() else data.stem).encode(errors="ignore").decode()
    return RunFolder.create_under(Path("runs"), f"{name[:_LONGEST_NAME]}-{config.loss}").path


def _claim(plan: Plan, folder: RunFolder, step: Step, held: contextlib.ExitStack) -> Save | None:
    """Lock the folder, and get it ready to go on from its last save. Nothing changes if it cannot."""
    held.enter_context(folder.locked())
    if folder.read() != plan.continues:
        raise UserError(f"another run has just used {folder.path}. Try again, or choose a new --out")
    save = folder.last_save()
    if save and (misfit := modules.misfit(save.state, step.state())):
        raise UserError(
            f"the checkpoint in {folder.path} does not fit its config.json and networks: {misfit}"
        )
    folder.write(plan.config, plan.images.fingerprint)
    for unfinished in folder.path.glob(f"*/{'[0-9]' * 7}.*{atomic.PARTIAL}"):
        unfinished.unlink()
    for path in save.damaged if save else ():
        # Under its own name it would count as the newest, and a good one would be pruned for it.
        path.replace(path.with_suffix(".damaged"))
        print(f"{path} is damaged, so the run goes on from the checkpoint before it.", flush=True)
    return save


def _restore(plan: Plan, folder: RunFolder, step: Step, held: contextlib.ExitStack) -> Progress:
    """Only the first rank reads, so the machines need not share a disk."""
    world, source = step.world, plan.config.init_from
    if world.size > 1 and (plan.networks.generator or plan.networks.critic):
        # Each rank has made the caller's networks for itself, perhaps from another seed.
        step.load(world.from_first(lambda: {name: x.cpu().clone() for name, x in step.state().items()}))
    if source and world.from_first(lambda: not folder.checkpoints.newest_first()):
        origin = world.from_first(lambda: fine_tuning.read(Path(source)))
        classes = list(plan.images.classes)
        step.start_from(fine_tuning.starting_weights(origin, plan.config, classes, step.state()))
    if save := world.from_first(lambda: _claim(plan, folder, step, held)):
        step.load(save.state)
        return save.progress
    return Progress()


def _critic(plan: Plan, step: Step) -> nn.Module:
    if plan.own.critic is not None:
        return plan.own.critic
    critic = models.build(plan.config, seed=0)[1].to(step.device)
    critic.load_state_dict(step.critic.result())
    return critic


def _fitted_to_the_clock(
    config: Config, given: Collection[str], step: Step, take_step: Callable[[int], None]
) -> Config:
    """Gives the step the schedule for as many steps as this machine takes in --max-seconds."""
    if not config.max_seconds or not config.anneal or "anneal" in given:
        return config
    budget = min(_TIMING_SHARE * config.max_seconds, _LONGEST_TIMING)
    config = schedule.fitted(config, config.max_seconds / pace.seconds_a_step(step, take_step, budget), given)
    step.schedule.replace(partial(schedule.schedule, config))
    return config


def train(
    plan: Plan,
    given: Collection[str],
    folder: RunFolder | None,
    world: World,
    started: float,
    *,
    callback: Callback | None = None,
    from_fit: bool = False,
) -> Run:
    """`given` names the settings that the user gave. `started` is a time from `time.monotonic`."""
    config, device = plan.config, torch.device(plan.config.device)
    folder = folder or RunFolder(world.from_first(lambda: _new_folder(config)))
    print(report.data(plan, given, shortened(plan.report)))
    report.introduce(plan, folder, world.size)
    with hardware.prepared(device), contextlib.ExitStack() as held:
        step = plan.step(world)
        scorer, progress = Scorer(plan, step), _restore(plan, folder, step, held)
        run, recorder = Run(config, folder, progress, scorer.sampler, partial(_critic, plan, step)), None

        def on_line(line: log.Line) -> bool:
            run.log.append(line)
            return callback is None or callback(line, run) is not False

        if world.is_first:
            recorder = Recorder(config, folder, step, plan.images, scorer.sampler, progress.step, on_line)
            run.log = list(log.read(folder.metrics))
        loop = Loop(config, step, scorer, recorder, progress, started)
        compiles = config.compile == "on" and not loop.finished()
        take_step, compiled = accelerate.prepare(step, compiles)
        if not plan.continues:
            run.config = _fitted_to_the_clock(config, given, step, take_step)
        recorded = dataclasses.replace(run.config, compile="off") if compiles and not compiled else run.config
        if recorded != config and world.is_first:
            folder.write(recorded, plan.images.fingerprint)
        run.signal = loop.run(take_step)
        run.detach()
        if world.is_first:
            report.conclude(run, loop.finished() and not run.signal, world.size, from_fit)
    return run
