"""Named sets of settings. Flags override them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from relfast.losses.names import LOSSES, split_penalty
from relfast.models.architecture import halvings, nearest_size
from relfast.recipes.config import Recipe
from relfast.system.errors import unknown
from relfast.system.size import Size

Values = dict[str, Any]
_LARGEST_DEFAULT_SIDE = {"cpu": 128, "cuda": 256}
_SMALL_SET = 10_000  # Images.
_STEPS = {"cpu": (20_000, 8000), "cuda": (100_000, 50_000)}  # For a large set, and for a small one.
_DEMO_STEPS = 2500
_PHOTO_STEPS = {"cpu": 6000, "cuda": 20_000}
_PHOTO_LOSS = "rasgan-r1r2"
_SMALLEST_PHOTO_SIDE = 64
# Any other value of these asks for something that `photos` cannot do, or was not tuned for.
_PHOTOS_NEED = {
    "arch": "modulated",
    "backbone": "resnet18",
    "generator_norm": "batch",
    "critic_norm": "none",
    "activation": "relu",
    "upsample": "transposed",
    "critic_bias": "on",
    "pack": 1,
    "optimiser": "muon",
    "updates": "one-pass",
    "critic_updates": 1,
    "generator_updates": 1,
    "own_generator": "off",
    "own_critic": "off",
}


class Situation(NamedTuple):
    """What a preset may depend on."""

    flags: Mapping[str, Any]
    device: torch.device
    data_size: Size
    images: int
    is_demo: bool = False
    ranks: int = 1

    @property
    def loss(self) -> tuple[str, str | None]:
        return split_penalty(self.flags.get("loss", Recipe.loss))


def _size(situation: Situation, arch: str) -> Size:
    shrink = min(1, _LARGEST_DEFAULT_SIDE[situation.device.type] / max(situation.data_size))
    fitting = nearest_size(arch, Size(*(round(side * shrink) for side in situation.data_size)))
    return situation.flags.get("size", fitting)


def _widths(device: str, arch: str, size: Size) -> tuple[int, int]:
    """The generator's and the critic's. Each halving doubles them, so large images start with fewer."""
    generators_widest, most = {"cpu": (128, 32), "cuda": (512, 64)}[device]
    doublings = halvings(arch, nearest_size(arch, size)) - 1
    # A narrow critic limits the detail, and a narrow generator mostly saves time.
    critic = min(most, 1024 >> doublings)
    generator = min(critic, max(generators_widest >> doublings, 16))
    # The other architectures have layers at the image's own size, which cost more.
    return (generator, critic) if arch in ("dcgan", "modulated") else (generator // 2, critic // 2)


def fast(situation: Situation) -> Values:
    """A small DCGAN, trained by Muon, with an averaged generator. docs/recipe.md has the evidence."""
    device, flags, (_, penalty) = situation.device.type, situation.flags, situation.loss
    arch = flags.get("arch", "dcgan")
    size = _size(situation, arch)
    generator_width, critic_width = _widths(device, arch, size)
    is_small = situation.images < _SMALL_SET and not situation.is_demo
    steps = _DEMO_STEPS if situation.is_demo else _STEPS[device][is_small]
    batch = 32 if device == "cpu" else max(64, 16 * situation.ranks)
    # A GPU's layers are wider, so a step of the same size in each entry moves their outputs further.
    rate = 2e-3 if device == "cpu" else 1e-3
    return {
        "arch": arch,
        "size": size,
        "noise": 16 if situation.is_demo else 128,
        "generator_width": generator_width,
        "critic_width": critic_width,
        # With neither biases nor batch norm, C(αx) = αC(x), and the samples' contrast wanders.
        "critic_bias": "on",
        "generator_norm": "none" if arch == "resnet" else "batch",
        # Something has to keep the critic smooth, and a penalty is enough.
        "critic_norm": "none" if penalty else "spectral",
        "power_iterations": 1,
        # γ grows with the number of pixels, as in StyleGAN2-ADA.
        "penalty_weight": 2.0 if penalty == "gp" else 0.3 * size.width * size.height / 32**2,
        "batch_size": math.ceil(batch / situation.ranks) * situation.ranks,
        "optimiser": "muon",
        "lr_critic": rate,
        "lr_generator": rate,
        "beta1": 0.0,
        "beta2": 0.99,
        "anneal": steps,
        "lr_final": 0.2 if flags.get("anneal", steps) else 1.0,
        "average": 0.1,
        "augment": "all" if is_small else "none",
        "steps": steps,
    }


def photos(situation: Situation) -> Values:
    """A modulated generator, and a critic on pretrained features. docs/photos.md has the evidence."""
    device, flags = situation.device.type, situation.flags
    size = _size(situation, flags.get("arch", "modulated"))
    steps = _PHOTO_STEPS[device]
    return (
        fast(situation)
        | _PHOTOS_NEED
        | {
            "size": size,
            "loss": _PHOTO_LOSS,
            "noise": 32,
            "generator_width": 16,
            "critic_width": 64,
            "critic_norm": "none" if split_penalty(flags.get("loss", _PHOTO_LOSS))[1] else "spectral",
            "penalty_weight": 0.12,
            "batch_size": 16 * situation.ranks,
            "lr_critic": 1e-3,
            "lr_generator": 4e-3,
            "anneal": steps,
            "average": 0.05,
            "augment": "colour,translation",
            "steps": steps,
        }
    )


def usual_loss(preset: str) -> str:
    return _PHOTO_LOSS if preset == "photos" else Recipe.loss


def default(situation: Situation) -> str:
    """The preset where none is named."""
    flags = situation.flags
    if flags.get("backbone_weights"):
        return "photos"
    is_photos = not situation.is_demo and min(_size(situation, "modulated")) >= _SMALLEST_PHOTO_SIDE
    suits = all(flags.get(name, value) == value for name, value in _PHOTOS_NEED.items())
    # Without a penalty, a critic on features lets the generator collapse.
    return "photos" if is_photos and suits and situation.loss[1] else "fast"


def paper_cifar10(situation: Situation) -> Values:
    """Table 2, first column. Every setting that is not named here is `Config`'s default."""
    loss = LOSSES.get(situation.loss[0])
    # The author's code halves the average form's losses, and the tables came from that code.
    weight = 0.5 if loss and loss.form == "average" else 1.0
    return {"size": Size(32, 32), "precision": "fp32", "steps": 100_000, "loss_weight": weight}


def paper_cifar10_wgangp(situation: Situation) -> Values:
    """Table 2, second column."""
    return paper_cifar10(situation) | {
        "lr_critic": 1e-4,
        "lr_generator": 1e-4,
        "beta2": 0.9,
        "critic_updates": 5,
    }


def _unstable(**change: Any) -> Callable[[Situation], Values]:
    """Table 3: batch norm in both networks, and then one change."""
    return lambda situation: paper_cifar10(situation) | {"critic_norm": "batch"} | change


def _cats(side: int, width: int, pack: int = 1) -> Callable[[Situation], Values]:
    """Table 4."""

    def preset(situation: Situation) -> Values:
        doubled = side == 64 and situation.loss in (("sgan", None), ("lsgan", None))
        return paper_cifar10(situation) | {
            "arch": "dcgan",
            "size": Size(side, side),
            "generator_width": width,
            "critic_width": width,
            "critic_norm": "batch",
            "pack": pack,
            "batch_size": 64 if doubled else 32,
        }

    return preset


PRESETS: dict[str, Callable[[Situation], Values]] = {
    "fast": fast,
    "photos": photos,
    "paper-cifar10": paper_cifar10,
    "paper-cifar10-wgangp": paper_cifar10_wgangp,
    "paper-cifar10-lr": _unstable(lr_critic=1e-3, lr_generator=1e-3),
    "paper-cifar10-beta": _unstable(beta1=0.9, beta2=0.9),
    "paper-cifar10-nonorm": _unstable(critic_norm="none", generator_norm="none"),
    "paper-cifar10-tanh": _unstable(activation="tanh"),
    "paper-cat64": _cats(64, width=64),
    "paper-cat128": _cats(128, width=64),
    "paper-cat256": _cats(256, width=32, pack=2),
}


def check_name(name: str) -> None:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
