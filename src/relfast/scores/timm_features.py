"""The pooled features of a pretrained timm network."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relfast.downloads import offline
from relfast.errors import UserError, unknown

_BATCH = {"cpu": 16, "cuda": 256}


def _pretrained(name: str) -> nn.Module:
    try:
        import timm
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UserError(f"--metric fd:{name} needs timm. Run: pip install timm") from None
    known = timm.list_pretrained()
    if name not in known:
        raise unknown("timm model", name, [n for n in known if n.startswith(name)] or known, most=5)
    repository = timm.get_pretrained_cfg(name).hf_hub_id  # type: ignore[union-attr]
    try:
        # Fetched here because timm would fall back on pickled weights, and ignore RELFAST_OFFLINE.
        weights = hf_hub_download(
            repository or f"timm/{name}", "model.safetensors", local_files_only=offline()
        )
    except Exception as error:  # The hub's client raises many kinds, from more than one HTTP library.
        cause = "they are not cached, and RELFAST_OFFLINE is set" if offline() else str(error).splitlines()[0]
        raise UserError(f"cannot get the weights of {name}: {cause}. --metric swd needs none") from None
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(
            name, pretrained=True, num_classes=0, pretrained_cfg_overlay={"file": weights}
        )


class TimmFeatures:
    """Images are stretched to the network's own input size, bilinearly with antialiasing, in float32."""

    def __init__(self, name: str, device: torch.device) -> None:
        network = _pretrained(name)
        config: dict = network.pretrained_cfg  # type: ignore[assignment]
        self._network = network.eval().to(device).to(memory_format=torch.channels_last)
        self._size, self._device = config["input_size"][1:], device
        self._mean, self._std = (
            255 * torch.tensor(config[k], device=device).view(3, 1, 1) for k in ("mean", "std")
        )

    @torch.no_grad()
    def __call__(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        for batch in batches:
            for images in batch.to(self._device).split(_BATCH[self._device.type]):
                x = ((images - self._mean) / self._std).contiguous(memory_format=torch.channels_last)
                yield self._network(F.interpolate(x, self._size, mode="bilinear", antialias=True))
