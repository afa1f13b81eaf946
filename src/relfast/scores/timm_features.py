"""The pooled features of a pretrained timm network."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from relfast.models import pretrained
from relfast.scores.network import Network
from relfast.system.errors import UserError, unknown

_DINOV2_SIZE = (224, 224)  # timm's own 518 px is over five times the work.


class TimmFeatures(Network):
    """Images are stretched to the network's own input size, bilinearly with antialiasing, in float32."""

    def __init__(self, name: str, device: torch.device) -> None:
        try:
            import timm
        except ImportError:
            raise UserError(f"--metric fd:{name} needs timm. Run: pip install timm") from None
        known = timm.list_pretrained()
        if name not in known:
            raise unknown("timm model", name, [n for n in known if n.startswith(name)] or known, most=5)
        self._name, self.device, is_dinov2 = name, device, "dinov2" in name
        options: dict[str, Any] = {"dynamic_img_size": True} if is_dinov2 else {}
        with torch.random.fork_rng(devices=[]):
            network = timm.create_model(name, num_classes=0, **options)
        self._config: dict = network.pretrained_cfg  # type: ignore[assignment]
        self._network = network.eval().requires_grad_(False).to(device).to(memory_format=torch.channels_last)
        self.size = _DINOV2_SIZE if is_dinov2 else self._config["input_size"][1:]
        self._mean, self._std = (
            255 * torch.tensor(self._config[k], device=device).view(3, 1, 1) for k in ("mean", "std")
        )
        with FlopCounterMode(display=False) as counter:
            self.width = self._features(torch.zeros(1, 3, 16, 16, device=device)).shape[1]
        self.flops = counter.get_total_flops()

    def load(self, weights: Path | None) -> str:
        repository = self._config.get("hf_hub_id") or f"timm/{self._name}"
        advice = "--metric-weights takes a file, and swd needs none"
        path = weights or pretrained.downloaded(self._name, repository, advice)
        return pretrained.load(self._network, path, self._name)

    def _features(self, images: Tensor) -> Tensor:
        x = ((images - self._mean) / self._std).contiguous(memory_format=torch.channels_last)
        return self._network(F.interpolate(x, self.size, mode="bilinear", antialias=True))
