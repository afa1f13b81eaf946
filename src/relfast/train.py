"""Train a relativistic GAN. Naming an existing run with --out continues it."""

import json
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from relfast import command, hardware, scores, settings
from relfast.config import CUSTOM, Config
from relfast.data import demo
from relfast.errors import UserError
from relfast.names import CustomLoss
from relfast.runs.folder import RunFolder
from relfast.training import plan, session
from relfast.training.display import duration


def _introduce(run: plan.Plan, folder: RunFolder) -> None:
    config, source = run.config, run.source
    resized = f" (from {source.size})" if source.size != config.size and source.name != "demo" else ""
    print(f"Data:   {source.name}, {source.count:,} images at {config.size}{resized}")
    print(f"Recipe: {config.loss}, preset {config.preset}, batch {config.batch_size}, {config.precision}")
    print(f"Device: {hardware.describe(torch.device(config.device))}")
    print(f"Folder: {folder.path}" + (" (continuing)" if run.continues else ""), flush=True)


def _conclude(config: Config, folder: RunFolder, outcome: session.Outcome) -> None:
    progress = outcome.progress
    state = "Stopped" if outcome.signal else "Finished" if outcome.steps_taken else "Already finished"
    times = f"{duration(progress.train_seconds)} of training, {duration(progress.wall_seconds)} in all"
    print(f"{state} at step {progress.step:,}: {times}.")
    if outcome.scored:
        first, last = outcome.scored[0], outcome.scored[-1]
        when = "" if last["step"] == progress.step else f", as of step {last['step']:,}"
        print(f"Score:    {config.metric} {first['score']:.1f} -> {last['score']:.1f}{when}")
    if config.data == "demo" and config.channels == 3 and max(config.size) <= 64:
        covered = demo.covered_modes(outcome.sampler.sample(1024).permute(0, 2, 3, 1).cpu().numpy())
        print(f"Modes:    {covered} of the demo set's {len(demo.MODES)}")
    print(f"Pictures: {folder.grid(progress.step)}")
    print(f"Curves:   {folder.curves}")
    again = f"python -m relfast.train --out {shlex.quote(str(folder.path.absolute()))}"
    if outcome.signal:
        print(f"Continue: {again}")
    elif not outcome.steps_taken:
        print(f"Extend:   {again} --steps {2 * progress.step}")


def main(argv: Sequence[str] | None = None, custom_loss: CustomLoss | None = None, age: float = 0) -> int:
    """Run the command, and return its exit status.

    `custom_loss` is what `--loss custom` means, with or without a penalty's suffix. `age` is the seconds
    that the command has already spent.
    """
    started = time.monotonic() - age
    parser = command.Parser("relfast.train", __doc__)
    parser.add_argument("--out", type=Path, help="the run's folder; default: a new one under runs/")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the data, print the settings, write nothing"
    )
    parser.add_settings(Config)
    flags = vars(parser.parse_args(argv))
    out, dry_run = flags.pop("out"), flags.pop("dry_run")

    folder = RunFolder(out.expanduser()) if out else None
    run = plan.make(flags, folder)
    config = run.config
    if (config.base_loss == CUSTOM) != (custom_loss is not None):
        raise UserError(
            "--loss custom goes with its functions: call relfast.train.main(argv, custom_loss=...)"
        )
    if dry_run:
        print(json.dumps({**settings.to_json(config), "images": run.source.count}, indent=2))
        return 0
    metric = scores.create(config.metric, torch.device(config.device))
    folder = folder or RunFolder.create_under(Path("runs"), f"{Path(config.data).stem}-{config.loss}")
    _introduce(run, folder)
    outcome = session.train(run, folder, metric, started, custom_loss)
    _conclude(config, folder, outcome)
    return 128 + outcome.signal if outcome.signal else 0


if __name__ == "__main__":
    command.run(lambda: main(age=max(0, time.time() - psutil.Process().create_time())))
