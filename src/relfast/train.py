"""Train a relativistic GAN. Naming an existing run with --out continues it."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from relfast import scores
from relfast.cli import command
from relfast.data import demo
from relfast.data.prepare import shortened
from relfast.losses.names import CustomLoss
from relfast.recipes.config import CUSTOM, Config
from relfast.runs import plan, session
from relfast.runs.display import duration
from relfast.runs.folder import RunFolder
from relfast.runs.log import quick_score
from relfast.system import clock, console, fields, hardware, world
from relfast.system.errors import UserError

_LONGEST_NAME = 50  # Characters of the data's name in a new folder's.
_TO_SAVE_MEMORY = "Split the batch with --micro-batch, or use --loader cache. A new run can also lower --size"


def _describe_data(run: plan.Plan, size_was_chosen: bool, report: Sequence[str]) -> str:
    config = run.config
    kind = {1: "grey images", 3: "images", 4: "images with alpha"}[config.channels]
    chosen = " (chosen from the data; --size changes it)" if size_was_chosen else ""
    return "\n        ".join(
        [f"Data:   {config.data}, {run.images.count:,} {kind} at {config.size}{chosen}", *report]
    )


def _introduce(run: plan.Plan, folder: RunFolder, ranks: int) -> None:
    config = run.config
    extras = config.precision + f", augment {config.augment}" * (config.augment != "none")
    print(f"Recipe: {config.loss}, preset {config.preset}, batch {config.batch_size}, {extras}")
    several = f", on each of {ranks} ranks" * (ranks > 1)
    streamed = f", loader {config.loader}" * (config.loader != "resident")
    print(f"Device: {hardware.describe(torch.device(config.device))}{several}{streamed}")
    if run.metric and run.metric.name != "swd":
        print(
            f"Scores: {config.metric} on {config.eval_samples:,} samples, "
            f"which reads higher than on {scores.FULL_SAMPLES:,}"
        )
    print(f"Folder: {folder.path}" + (" (continuing)" if run.continues else ""), flush=True)


def _conclude(config: Config, folder: RunFolder, outcome: session.Outcome, ranks: int) -> None:
    progress, quoted = outcome.progress, console.quoted(folder.path.absolute())
    state = "Stopped" if outcome.signal else "Finished" if outcome.steps_taken else "Already finished"
    times = f"{duration(progress.train_seconds)} of training, {duration(progress.wall_seconds)} in all"
    print(f"{state} at step {progress.step:,}: {times}.")
    if outcome.scored:
        first, last = outcome.scored[0], outcome.scored[-1]
        when = "" if last["step"] == progress.step else f", as of step {last['step']:,}"
        print(f"Score:    {config.metric} {quick_score(first):.1f} -> {quick_score(last):.1f}{when}")
        if "quick_score" in last:
            print(
                f"In full:  {last['score']:.2f}, on {last['score_samples']:,} samples "
                f"against {last['score_reals']:,} images"
            )
        elif config.metric != "swd":
            print(f"In full:  not taken. Run: python -m relfast.evaluate {quoted}")
    if config.data == "demo" and config.channels == 3 and max(config.size) <= 64:
        covered = demo.covered_modes(outcome.sampler.sample(1024).permute(0, 2, 3, 1).cpu().numpy())
        print(f"Modes:    {covered} of the demo set's {len(demo.MODES)}")
    print(f"Pictures: {folder.grid(progress.step)}")
    print(f"Curves:   {folder.curves}")

    def again(*flags: str) -> str:
        if config.base_loss == CUSTOM:
            return f"relfast.train.main({['--out', str(folder.path.absolute()), *flags]!r}, custom_loss=...)"
        return " ".join([world.launcher(ranks), "-m relfast.train --out", quoted, *flags])

    if outcome.signal:
        print(f"Continue: {again()}")
    elif not outcome.steps_taken:
        print(f"Extend:   {again('--steps', str(2 * progress.step))}")


def _folder_name(config: Config) -> str:
    data = Path(config.data)
    name = (data.name if data.is_dir() else data.stem).encode(errors="ignore").decode()
    return f"{name[:_LONGEST_NAME]}-{config.loss}"


def _run(flags: dict[str, Any], ranks: world.World, custom_loss: CustomLoss | None, started: float) -> int:
    out, dry_run = flags.pop("out"), flags.pop("dry_run")
    folder = RunFolder(out) if out else None
    run = plan.make(flags, folder, ranks, dry_run)
    config = run.config
    if (config.base_loss == CUSTOM) != (custom_loss is not None):
        raise UserError(
            "--loss custom goes with its functions: call relfast.train.main(argv, custom_loss=...)"
        )
    chosen = (
        not (run.continues or flags.keys() & {"size", "init_from"})
        and config.preset == "fast"
        and config.data != "demo"
    )
    if dry_run:
        print(_describe_data(run, chosen, run.report), file=sys.stderr)
        print(json.dumps({**fields.to_json(config), "images": run.images.count}, indent=2))
        return 0
    name = _folder_name(config)
    folder = folder or RunFolder(ranks.from_first(lambda: RunFolder.create_under(Path("runs"), name).path))
    print(_describe_data(run, chosen, shortened(run.report)))
    _introduce(run, folder, ranks.size)
    outcome = session.train(run, folder, ranks, started, custom_loss)
    if ranks.is_first:
        _conclude(config, folder, outcome, ranks.size)
    return 128 + outcome.signal if outcome.signal else 0


@console.forgiving()
def main(argv: Sequence[str] | None = None, custom_loss: CustomLoss | None = None, age: float = 0) -> int:
    """Run the command, and return its exit status.

    `custom_loss` is what `--loss custom` means, with or without a penalty's suffix. `age` is the seconds
    that the command has already spent.
    """
    started = time.monotonic() - age
    parser = command.Parser("relfast.train", __doc__)
    parser.add_argument("--out", type=command.path, help="the run's folder; default: a new one under runs/")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the data, print the settings, write nothing"
    )
    parser.add_settings(Config)
    flags = vars(parser.parse_args(argv))
    with world.join() as ranks:
        return _run(flags, ranks, custom_loss, started)


if __name__ == "__main__":
    command.run(lambda: main(age=time.monotonic() - clock.LOADED), _TO_SAVE_MEMORY)
