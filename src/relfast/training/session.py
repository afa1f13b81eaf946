"""One sitting of a run: from its folder to the loop."""

import dataclasses
from typing import NamedTuple

import torch

from relfast import hardware, scores
from relfast.errors import UserError
from relfast.models.sampler import Sampler
from relfast.names import CustomLoss
from relfast.runs.folder import Progress, RunFolder
from relfast.runs.log import Line
from relfast.training import accelerate
from relfast.training.loop import Loop
from relfast.training.plan import Plan
from relfast.training.recorder import Recorder
from relfast.training.step import Step


class Outcome(NamedTuple):
    progress: Progress
    steps_taken: int
    scored: list[Line]
    sampler: Sampler
    signal: int | None


def train(
    plan: Plan,
    folder: RunFolder,
    metric: scores.Metric | None,
    started: float,
    custom_loss: CustomLoss | None,
) -> Outcome:
    config, device = plan.config, torch.device(plan.config.device)
    hardware.prepare(device)
    step = Step(config, plan.images, device, custom_loss=custom_loss)
    with folder.locked():
        if folder.read() != plan.continues:
            raise UserError(f"another run has just used {folder.path}. Try again, or choose a new --out")
        progress = Progress()
        if checkpoint := folder.load_checkpoint(step.state()):
            state, progress = checkpoint
            step.load(state)
            del state, checkpoint
        first = progress.step
        folder.write(config, plan.fingerprint)
        recorder = Recorder(config, folder, step, plan.images, metric, first)
        loop = Loop(config, step, recorder, progress, started)
        if config.compile == "on" and not loop.finished():
            print("Compiling, which takes up to a minute the first time.", flush=True)
            if not accelerate.compile_step(step):
                folder.write(dataclasses.replace(config, compile="off"), plan.fingerprint)
        signal = loop.run(accelerate.runner(step))
    return Outcome(
        progress, progress.step - first, recorder.log.scored, recorder.sampler(progress.step), signal
    )
