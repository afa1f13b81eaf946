"""Gets a recipe's backbone ready."""

from pathlib import Path

from relfast.data.images import Images
from relfast.engine.network import Network
from relfast.models import backbone, pretrained
from relfast.recipes.config import Config
from relfast.system import seeding
from relfast.system.downloads import offline
from relfast.system.errors import UserError

_MEASURED_IMAGES = 64


def _downloaded() -> Path:
    return pretrained.downloaded(backbone.MODEL, f"timm/{backbone.MODEL}", "--backbone-weights takes a file")


def why_missing(download: bool) -> str | None:
    """Why the hub's weights cannot be had. Where only a download could tell, it must be allowed."""
    try:
        if download or offline():
            _downloaded()
    except UserError as error:
        return str(error)
    return None


def loaded(config: Config) -> tuple[backbone.Backbone, str]:
    """The backbone with its weights, and their digest."""
    module, name = backbone.Backbone(config), backbone.MODEL
    path = Path(config.backbone_weights) if config.backbone_weights else _downloaded()
    digest = pretrained.load(module.resnet, path, name)[:16]
    if config.backbone_digest not in (None, digest):
        raise UserError(
            f"{path} is not the backbone that the run's critic was trained on, whose SHA-256 begins with "
            f"{config.backbone_digest}. Give that one with --backbone-weights"
        )
    return module, digest


def network(module: backbone.Backbone, images: Images) -> Network:
    batches = images.batches(min(_MEASURED_IMAGES, images.count))
    with seeding.seeded([0]):
        module.freeze([batch / 127.5 - 1 for batch in batches])
    return Network(module=module, float32=(), muon=(), autocast=False)
