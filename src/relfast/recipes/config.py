"""Every setting of a run, in small groups. The defaults here are the paper's, and presets change them."""

from dataclasses import dataclass
from typing import Literal

from relfast.data.rules import DATA_VERSION
from relfast.losses import names
from relfast.models.architecture import Architecture
from relfast.ops import plain_augment
from relfast.scores.swd import MOST_SWD_SAMPLES
from relfast.system.errors import UserError
from relfast.system.fields import Group, Switch, setting

CUSTOM = "custom"  # The name of a loss that is given as functions.


def normal_loss(name: str) -> str:
    """The one spelling of a loss's name that a run records."""
    base, penalty = names.split_penalty(name)
    if base not in names.LOSSES and base != CUSTOM:
        raise names.unknown_loss(name)
    return f"{base}-{penalty}" if penalty else base


@dataclass(frozen=True, kw_only=True)
class Loss(Group):
    """The loss"""

    loss: str = setting("rasgan-gp", "such as rasgan, ralsgan or rsgan-gp")
    loss_weight: float = setting(1.0, "multiplies both losses, but not the penalty", 0)
    penalty_weight: float = setting(10.0, "λ for -gp, γ for the other penalties", 0)
    own_terms: str | None = setting(None, None)  # The names of those that `relfast.fit` was given.

    def __post_init__(self) -> None:
        super().__post_init__()
        if normal_loss(self.loss) != self.loss:
            raise UserError(f"--loss {self.loss} must be spelled {normal_loss(self.loss)}")

    @property
    def base_loss(self) -> str:
        return names.split_penalty(self.loss)[0]

    @property
    def penalty(self) -> str | None:
        return names.split_penalty(self.loss)[1]


@dataclass(frozen=True, kw_only=True)
class Optimisation(Group):
    """The updates"""

    batch_size: int = setting(32, "samples in each update", 2, 65536)
    optimiser: Literal["adam", "muon"] = setting(
        "adam", "muon takes the layers' weights, and leaves Adam the rest"
    )
    muon_iterations: int = setting(3, "more of them even out Muon's step further, and take longer", 3, 5)
    beta1: float = setting(0.5, "Adam's β1", 0, 0.999999)
    beta2: float = setting(0.999, "Adam's β2", 0, 0.999999)
    weight_decay: float = setting(0.0, "an L2 penalty on the weights", 0)
    updates: Literal["alternating", "one-pass"] = setting(
        "alternating", "one-pass updates both networks from the same batch"
    )
    critic_updates: int = setting(1, "critic updates in a step", 1, 100)
    generator_updates: int = setting(1, "generator updates in a step", 1, 100)
    power_iterations: int = setting(5, "spectral norm's, after each update", 1, 100)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "auto is bf16 where the hardware has it, else fp16 on tensor cores"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.updates == "one-pass" and self.critic_updates * self.generator_updates > 1:
            raise UserError("--updates one-pass makes one update of each network a step")


@dataclass(frozen=True, kw_only=True)
class Rates(Group):
    """Learning rates and schedules"""

    lr_critic: float = setting(2e-4, "the critic's learning rate", 0, 1)
    lr_generator: float = setting(2e-4, "the generator's learning rate", 0, 1)
    lr_decay: float = setting(0.0, "the share of the learning rate that is lost at each step", 0, 1)
    warm_up: int = setting(0, "steps over which the learning rates rise from zero", 0)
    anneal: int = setting(
        0, "steps over which --lr-final and --penalty-final are reached; default: the run's length", 0
    )
    lr_final: float = setting(1.0, "the share of the learning rates that is left after --anneal", 0, 1)
    penalty_final: float = setting(1.0, "the share of the penalty's weight that is left after --anneal", 0, 1)
    average: float = setting(0.0, "half-life of the generator's average, as a share of the run so far", 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.anneal and min(self.lr_final, self.penalty_final) < 1:
            raise UserError("--lr-final and --penalty-final need --anneal")


@dataclass(frozen=True, kw_only=True)
class Showing(Group):
    """How the images are shown"""

    augment: str = setting("none", "none, all, or some of colour,translation,cutout; not seen in the samples")
    flip: Switch = setting("off", "also train on mirror images")
    conditional: Switch = setting("off", "learn the classes: sub-folders, or the source's own labels")
    data_version: int = setting(DATA_VERSION, None, 1, DATA_VERSION)

    def __post_init__(self) -> None:
        super().__post_init__()
        plain_augment.kinds(self.augment)


@dataclass(frozen=True, kw_only=True)
class Start(Group):
    """Where a run starts"""

    preset: str = setting(
        "paper-cifar10",
        "photos, fast, or one of the paper's; default: from the data. Other flags override it",
    )
    init_from: str | None = setting(
        None, "start from this run's networks, at its size or at 2, 4, ... times that"
    )
    seed: int = setting(1, "decides the first weights, the noise and the order of the data", 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class Score(Group):
    """The score"""

    metric: str = setting("auto", "auto, fid, swd, fd:<timm model> or none")
    eval_samples: int = setting(1024, "generated images behind a score during training", 2, 1_000_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric == "swd" and self.eval_samples > MOST_SWD_SAMPLES:
            raise UserError(f"--eval-samples must be at most {MOST_SWD_SAMPLES} with --metric swd")


@dataclass(frozen=True, kw_only=True)
class Limits(Group):
    """The data, and when to stop"""

    data: str = setting("demo", "a folder, an archive, an array, demo, or a set such as cifar10")
    steps: int | None = setting(None, "stop after this many steps in all; default: the preset's", 1)
    max_seconds: float | None = setting(None, "train for this many seconds in all; default: no limit", 0.001)
    target_score: float | None = setting(None, "stop at this score or a lower one", 0)


@dataclass(frozen=True, kw_only=True)
class Machine(Group):
    """The machine"""

    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    compile: Literal["auto", "on", "off"] = setting(
        "auto", "auto compiles when the run is long enough to gain"
    )
    loader: Literal["auto", "resident", "cache", "dali", "dataset"] = setting(
        "auto", "auto is resident if the images fit on the device, else cache if they fit on the disk"
    )
    backbone_weights: str | None = setting(
        None, "the pretrained weights of --preset photos as a file, in place of a download"
    )
    micro_batch: int | None = setting(None, "the most samples that a device takes at once", 1)


@dataclass(frozen=True, kw_only=True)
class Recording(Group):
    """Scoring, logging and saving"""

    full_score: Literal["auto", "on", "off"] = setting(
        "auto", "take the last score by the full protocol; auto, where that is quick beside the run"
    )
    metric_weights: str | None = setting(None, "the metric's weights as a file, in place of a download")
    tensorboard: Switch = setting("off", "also log to TensorBoard")
    log_every: int = setting(100, "steps between lines of metrics.jsonl", 1)
    eval_every: int = setting(1000, "steps between scores", 1)
    checkpoint_every: int | None = setting(None, "steps between saves, which also come every two minutes", 1)


@dataclass(frozen=True, kw_only=True)
class Recipe(Start, Loss, Showing, Architecture, Optimisation, Rates, Score):
    """What a run is. None of it can change when the run is continued."""


@dataclass(frozen=True, kw_only=True)
class Config(Limits, Recipe, Machine, Recording):
    """A recipe, with where and for how long to run it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_score is not None and self.metric == "none":
            raise UserError("--target-score needs a score, and --metric is none")
        if self.full_score == "on" and self.metric in ("swd", "none"):
            raise UserError(f"--full-score is for fid and fd:, not --metric {self.metric}")
