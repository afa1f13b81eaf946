"""What `--init-from` takes from another run: its networks' shapes, and then their weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from relfast import models
from relfast.models.architecture import Architecture
from relfast.recipes import presets
from relfast.recipes.config import Config
from relfast.recipes.own import Own
from relfast.runs import growing, tensor_file
from relfast.runs.folder import RunFolder
from relfast.system import fields, modules
from relfast.system.errors import UserError

_WARM_UP = 200  # Adam's first steps are full-sized whatever the gradient, and would undo training.


def fixed_settings(old: Config, given: Mapping[str, Any]) -> list[str]:
    """Those that the old run's weights decide. Spectral norm has no weights, so a critic's can come or go."""
    free = {"classes"}
    if given.get("size") in growing.sizes(old)[1:]:
        free.add("size")
    if "batch" not in (old.critic_norm, given.get("critic_norm")):
        free.add("critic_norm")
    fixed = [name for name in fields.names(Architecture) if name not in free]
    # Its critic judges features, and no other preset's does.
    return [*fixed, "preset"] if "photos" in (old.preset, given.get("preset")) else fixed


def inherited(given: Mapping[str, Any], own: Own) -> dict[str, Any]:
    """The settings that come with the other run's networks."""
    path = Path(given["init_from"])
    if path.is_file():
        raise UserError(f"--init-from takes a run's folder, as it needs the critic too. {path} is a file")
    old = RunFolder.existing(path)[1].config
    own.check_networks(old, path)
    fixed = fixed_settings(old, given)
    if "size" in fixed and given.get("size", old.size) != old.size:
        sizes = " or ".join(map(str, growing.sizes(old)))
        raise UserError(f"the networks of {path} can start a run at --size {sizes}, and not {given['size']}")
    if differences := fields.differences(given, old, fixed):
        raise UserError(f"{path} has networks made with {differences}, and --init-from cannot change that")
    # The critic's norm suits its loss, so another loss gets the norm that a new run would.
    if given.get("loss", presets.usual_loss(old.preset)) == old.loss:
        fixed.append("critic_norm")
    return {name: getattr(old, name) for name in [*fixed, "backbone_weights"]} | {"warm_up": _WARM_UP}


class Origin(NamedTuple):
    config: Config
    state: dict[str, Tensor]
    classes: list[str]


def read(path: Path) -> Origin:
    folder, record = RunFolder.existing(path)
    if not (save := folder.checkpoints.load()):
        raise UserError(f"--init-from {path}: that run has no checkpoint")
    classes = tensor_file.load_tensors(folder.generator)[1]["classes"] if record.config.classes else {}
    return Origin(record.config, save.state, list(classes))


def _old_labels(new: Sequence[str], old: Sequence[str]) -> dict[int, int]:
    """For each new label: the old class of the same name, or else the next one that is left over."""
    labels, kept = {name: label for label, name in enumerate(old)}, set(new)
    spare = (label for name, label in labels.items() if name not in kept)
    found = {label: labels[name] if name in labels else next(spare, None) for label, name in enumerate(new)}
    return {label: theirs for label, theirs in found.items() if theirs is not None}


def starting_weights(
    origin: Origin, config: Config, classes: Sequence[str], fresh: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The other run's critic and averaged generator, under the names and in the shapes of `fresh`."""
    state = dict(origin.state)
    if origin.config.critic_norm == "spectral" and config.critic_norm != "spectral":
        # The critic stays the same function, so its raw weights take on their norm.
        names = models.spectral_weights(models.build(origin.config, 0)[1], config.arch)
        for name, sigma in zip(names, state["critic.spectral.sigma"], strict=True):
            state[f"critic.weights.{name}"] = state[f"critic.weights.{name}"] / sigma
    labels, weights = _old_labels(classes, origin.classes), {}
    grown = growing.old_names(origin.config, config) if config.size != origin.config.size else None
    for name, ours in fresh.items():
        old_name = name if grown is None else grown.get(name, "")
        theirs = state.get(old_name.replace("generator.weights.", "average."), state.get(old_name))
        role, kind, *_ = f"{name}.".split(".")
        if kind not in ("weights", "buffers") or role == "average":
            continue
        is_own = getattr(config, f"own_{role}") == "on"
        if is_own and (misfit := modules.misfit({} if theirs is None else {name: theirs}, {name: ours})):
            raise UserError(f"--init-from {config.init_from} does not fit the {role}: {misfit}")
        if theirs is None:
            continue
        if is_own:
            weights[name] = theirs
        elif name == "generator.weights.0.weight" or name.endswith(".projection"):
            # These have a slice for each class. In the generator's, those follow the noise's.
            axis, noise = int(ours.ndim == 2), 0 if name.endswith(".projection") else config.noise
            weights[name] = ours.cpu().clone()
            target, source = weights[name].movedim(axis, 0), theirs.movedim(axis, 0)
            pairs = [(row, row) for row in range(noise)] + [(noise + a, noise + b) for a, b in labels.items()]
            for new, old in pairs:
                target[new] = growing.widened(source[old], target[new])
        else:
            weights[name] = growing.widened(theirs, ours)
    return weights
