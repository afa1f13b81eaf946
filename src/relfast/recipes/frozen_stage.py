"""Gets a recipe's backbone ready."""

from pathlib import Path

from relfast.data.images import Images
from relfast.engine.network import Network
from relfast.models import backbone, pretrained
from relfast.recipes.config import Config
from relfast.system.errors import UserError

_MEASURED_IMAGES = 64


def loaded(config: Config) -> tuple[backbone.Backbone, str]:
    """The backbone with its weights, and their digest."""
    module, name = backbone.Backbone(config), backbone.MODEL
    if config.backbone_weights:
        path = Path(config.backbone_weights)
    else:
        path = pretrained.downloaded(name, f"timm/{name}", "--backbone-weights takes a file")
    digest = pretrained.load(module.resnet, path, name)[:16]
    if config.backbone_digest not in (None, digest):
        raise UserError(
            f"{path} is not the backbone that the run's critic was trained on, whose SHA-256 begins with "
            f"{config.backbone_digest}. Give that one with --backbone-weights"
        )
    return module, digest


def network(module: backbone.Backbone, images: Images) -> Network:
    batches = images.batches(min(_MEASURED_IMAGES, images.count))
    module.freeze([batch / 127.5 - 1 for batch in batches])
    return Network(module=module, float32=(), muon=(), autocast=False, may_be_random=False)
