"""Everything that decides the shapes of the two networks."""

from dataclasses import dataclass
from typing import Literal

from relfast.system import fields
from relfast.system.errors import UserError
from relfast.system.fields import Group, Switch, setting
from relfast.system.size import LARGEST, MOST_CLASSES, SMALLEST, Size

Norm = Literal["batch", "spectral", "none"]
_SMALLEST_OWN = 8  # For networks that are not relfast's. A score's patches have 7 pixels a side.


def nearest_size(arch: str, size: Size) -> Size:
    """The nearest size that this architecture can make."""
    width, height = (min(max(side, SMALLEST), LARGEST) for side in size)

    def rounded(like: Size) -> Size:
        unit = 2 ** halvings(arch, like)
        return Size(round(width / unit) * unit, round(height / unit) * unit)

    # Rounding up to a power of two adds a halving, and the long side has to allow for that too.
    return rounded(rounded(Size(width, height)))


def halvings(arch: str, size: Size) -> int:
    """How often the critic halves an image. The standard CNN aside, until the short side is 4 to 7."""
    return 3 if arch == "standard" else min(size).bit_length() - 3


@dataclass(frozen=True, kw_only=True)
class Architecture(Group):
    """The networks"""

    arch: Literal["standard", "dcgan", "resnet", "modulated"] = setting(
        "standard", "the paper's CNN, DCGAN, residual, or a modulated generator with DCGAN's critic"
    )
    # The frozen, pretrained network that the critic judges by. The preset chooses it, with rates to match.
    backbone: Literal["none", "resnet18"] = setting("none", None)
    backbone_digest: str | None = setting(None, None)  # The start of its weights' SHA-256.
    size: Size = setting(Size(32, 32), "128, or 128x96 (width by height); default: from the data")
    channels: int = setting(3, "1 for grey, 3 for colour, 4 with alpha; default: 1 or 3, from the data", 1, 4)
    classes: int = setting(0, None, 0, MOST_CLASSES)
    noise: int = setting(128, "length of the generator's input", 1, 4096)
    generator_width: int = setting(64, "channels of the generator's narrowest layer", 1, 1024)
    critic_width: int = setting(64, "channels of the critic's narrowest layer", 1, 1024)
    generator_norm: Norm = setting("batch", "the generator's normalisation")
    critic_norm: Norm = setting("spectral", "the critic's normalisation")
    activation: Literal["relu", "tanh", "selu"] = setting("relu", "in both; the critic's relu is leaky")
    upsample: Literal["transposed", "nearest"] = setting("transposed", "how the generator doubles its size")
    critic_bias: Switch = setting("off", "add a bias to the first layer of DCGAN's critic")
    pack: int = setting(1, "images that the critic judges as one sample (PacGAN)", 1, 16)
    # Those that `relfast.fit` was given. The frozen stage is known by a digest of its weights.
    own_generator: Switch = setting("off", None)
    own_critic: Switch = setting("off", None)
    own_features: str | None = setting(None, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels == 2:
            raise UserError("--channels must be 1, 3 or 4, not 2")
        if self.classes and self.pack > 1:
            raise UserError("--conditional needs --pack 1, as packed images have no one class")
        if self.backbone != "none" and (
            self.pack > 1 or self.critic_norm == "batch" or self.own_critic == "on"
        ):
            raise UserError("--preset photos needs relfast's critic, with --pack 1 and no batch norm")
        if self.arch == "modulated" and self.own_generator == "off":
            for name, value in {
                "generator_norm": "batch",
                "activation": "relu",
                "upsample": "transposed",
            }.items():
                if getattr(self, name) != value:
                    raise UserError(f"--arch modulated needs {fields.flag(name)} {value}")
        if self.own_generator == self.own_critic == "on":
            if not _SMALLEST_OWN <= min(self.size) <= max(self.size) <= LARGEST:
                raise UserError(f"--size must be from {_SMALLEST_OWN} to {LARGEST} a side, not {self.size}")
        elif (nearest := nearest_size(self.arch, self.size)) != self.size:
            raise UserError(f"--arch {self.arch} cannot make --size {self.size}. The nearest is {nearest}")

    @property
    def halvings(self) -> int:
        return halvings(self.arch, self.size)

    @property
    def latent(self) -> int:
        """The length of the generator's input."""
        return self.noise + self.classes

    @property
    def base(self) -> tuple[int, int]:
        """The height and width of the smallest feature map."""
        return self.size.height >> self.halvings, self.size.width >> self.halvings
