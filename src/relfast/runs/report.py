"""What is printed before and after a run."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from relfast import scores
from relfast.data import demo
from relfast.recipes import memory
from relfast.recipes.config import CUSTOM
from relfast.runs import forecast, log
from relfast.runs.display import duration, how_to_shorten
from relfast.runs.folder import RunFolder
from relfast.runs.log import quick_score
from relfast.runs.plan import Plan
from relfast.runs.run import Run
from relfast.system import console, fields, hardware, world


def data(plan: Plan, given: Collection[str], lines: Sequence[str]) -> str:
    """`given` names the settings that the user gave."""
    config = plan.config
    kind = {1: "grey images", 3: "images", 4: "images with alpha"}[config.channels]
    first = f"Data:   {config.data}, {plan.images.count:,} {kind} at {config.size}"
    is_fixed = plan.continues or "size" in given or config.init_from or config.own_generator == "on"
    if not is_fixed and config.preset in ("fast", "photos") and config.data != "demo":
        first += " (chosen from the data; --size changes it)"
    return "\n        ".join([first, *lines])


def _memory_gb(plan: Plan, ranks: int) -> float:
    return round(sum(memory.needs(plan.networks.costs, plan.images.count, ranks).values()) / 1e9, 1)


def settings(plan: Plan, ranks: int) -> dict[str, Any]:
    """What a dry run prints as JSON."""
    return fields.to_json(plan.config) | {"images": plan.images.count, "memory_gb": _memory_gb(plan, ranks)}


def _roughly(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"about {seconds / length:,.0f} {unit}"
    return "about a minute" if seconds >= 45 else "under a minute"


def _length(plan: Plan, folder: RunFolder | None, ranks: int) -> Iterator[str]:
    config, last = plan.config, {"step": 0, "train_seconds": 0}
    if plan.continues and folder and folder.metrics.is_file():
        for line in log.read(folder.metrics):
            last |= line
    left = forecast.seconds_left(plan.networks.costs, ranks, last["step"], last["train_seconds"])
    limits = []
    if config.steps:
        limits.append(f"{config.steps:,} steps")
    if config.max_seconds:
        limits.append(f"{duration(config.max_seconds)} of training")
    if config.target_score is not None:
        limits.append(f"a score of {config.target_score:g}")
    text = "Length: " + " or ".join(limits)
    if last["step"]:
        text += f"; after step {last['step']:,}, the rest should take {_roughly(left)}"
    elif config.steps:
        text += f", which should take {_roughly(left)}"
    yield text
    if advice := how_to_shorten(config, left, is_new=not last["step"]):
        yield f"        {advice}"


def _outlook(plan: Plan, folder: RunFolder | None, ranks: int) -> Iterator[str]:
    config, device = plan.config, torch.device(plan.config.device)
    recipe = [config.loss, f"preset {config.preset}", f"batch {config.batch_size}", config.precision]
    if config.augment != "none":
        recipe.append(f"augment {config.augment}")
    machine = [hardware.describe(device)]
    if ranks > 1:
        machine.append(f"on each of {ranks} ranks")
    if config.loader != "resident":
        machine.append(f"loader {config.loader}")
    yield f"Recipe: {', '.join(recipe)}"
    if config.backbone != "none":
        yield "        The critic judges by the features of a pretrained network"
    if config.init_from and not plan.continues:
        yield f"        It starts from the networks of {config.init_from}"
    yield f"Device: {', '.join(machine)}"
    yield f"Memory: about {_memory_gb(plan, ranks):,.1f} GB of its {hardware.memory(device) / 1e9:,.0f} GB"
    yield from _length(plan, folder, ranks)
    if plan.metric and plan.metric.name != "swd":
        yield (
            f"Scores: {config.metric} on {config.eval_samples:,} samples, "
            f"which reads higher than on {scores.FULL_SAMPLES:,}"
        )
    if warning := scores.flattery(config.backbone, [config.metric]):
        yield f"        {warning}"
    if folder:
        yield f"Folder: {folder.path}" + (" (continuing)" if plan.continues else "")


def preview(plan: Plan, given: Collection[str], folder: RunFolder | None, ranks: int) -> str:
    """What a dry run says in words."""
    return "\n".join([data(plan, given, plan.report), *_outlook(plan, folder, ranks)])


def introduce(plan: Plan, folder: RunFolder, ranks: int) -> None:
    print(*_outlook(plan, folder, ranks), sep="\n")
    print(f"Watch:  {folder.latest} and {folder.curves.name} beside it", flush=True)


def _scores(run: Run, advice: str) -> None:
    if not (scored := [line for line in run.log if line.get("score") is not None]):
        return
    first, last = scored[0], scored[-1]
    when = "" if last["step"] == run.step else f", as of step {last['step']:,}"
    print(f"Score:    {run.config.metric} {quick_score(first):.1f} -> {quick_score(last):.1f}{when}")
    if "quick_score" in last:
        print(
            f"In full:  {last['score']:.2f}, on {last['score_samples']:,} samples "
            f"against {last['score_reals']:,} images"
        )
    elif run.config.metric != "swd":
        print(f"In full:  not taken. {advice}")
    if warning := scores.flattery(run.config.backbone, [run.config.metric]):
        print(f"          {warning}")


def conclude(run: Run, is_finished: bool, ranks: int, from_fit: bool) -> None:
    config, progress, folder = run.config, run.progress, RunFolder(run.folder)
    quoted, has_trained = console.quoted(run.folder.absolute()), run.step > run.first_step
    state = "Stopped" if not is_finished else "Finished" if has_trained else "Already finished"
    times = f"{duration(progress.train_seconds)} of training, {duration(progress.wall_seconds)} in all"
    print(f"{state} at step {run.step:,}: {times}.")
    _scores(run, "relfast.score takes it" if from_fit else f"Run: relfast evaluate {quoted}")
    if config.data == "demo" and config.channels == 3 and max(config.size) <= 64:
        covered = demo.covered_modes(run.generator.sample(1024).permute(0, 2, 3, 1).cpu().numpy())
        print(f"Modes:    {covered} of the demo set's {len(demo.MODES)}")
    print(f"Pictures: {folder.latest}")
    print(f"Curves:   {folder.curves}")

    def again(steps: int | None = None) -> str:
        flags = ["--steps", str(steps)] if steps else []
        if from_fit:
            return f"call relfast.fit again with out={str(run.folder)!r}" + (
                f", steps={steps}" if steps else ""
            )
        if config.base_loss == CUSTOM:
            return f"relfast.train.main({['--out', str(run.folder.absolute()), *flags]!r}, custom_loss=...)"
        return " ".join([world.train_command(ranks), "--out", quoted, *flags])

    if not is_finished:
        print(f"Continue: {again()}")
    elif not has_trained:
        print(f"Extend:   {again(2 * run.step)}")
