"""The pooled features of a pretrained timm network."""

import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from relfast.scores.network import Network
from relfast.system.downloads import offline, sha256
from relfast.system.errors import UserError, unknown

_DINOV2_SIZE = (224, 224)  # timm's own 518 px is over five times the work.


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True))
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        ValueError,
        TypeError,
        LookupError,
    ):
        raise UserError(
            f"{path} is not a file of weights: a .safetensors file, or a saved state dict"
        ) from None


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
        self._size = _DINOV2_SIZE if is_dinov2 else self._config["input_size"][1:]
        self._mean, self._std = (
            255 * torch.tensor(self._config[k], device=device).view(3, 1, 1) for k in ("mean", "std")
        )
        with FlopCounterMode(display=False) as counter:
            self.width = self._features(torch.zeros(1, 3, 16, 16, device=device)).shape[1]
        self.flops = counter.get_total_flops()

    def _downloaded(self) -> Path:
        from huggingface_hub import hf_hub_download

        repository = self._config.get("hf_hub_id") or f"timm/{self._name}"
        try:
            # Fetched here because timm would fall back on pickled weights, and ignore RELFAST_OFFLINE.
            return Path(hf_hub_download(repository, "model.safetensors", local_files_only=offline()))
        except Exception as error:  # The hub's client raises many kinds, from more than one HTTP library.
            cause = (
                "they are not cached, and RELFAST_OFFLINE is set" if offline() else str(error).splitlines()[0]
            )
            raise UserError(
                f"cannot get the weights of {self._name}: {cause}. "
                "--metric-weights takes a file, and swd needs none"
            ) from None

    def load(self, weights: Path | None) -> str:
        path = weights or self._downloaded()
        tensors = _tensors(path)
        try:
            # A file may also hold the classifier, which is not wanted.
            missing = self._network.load_state_dict(tensors, strict=False).missing_keys
        except RuntimeError:
            raise UserError(f"{path} does not hold the weights of {self._name}: the shapes differ") from None
        if missing:
            raise UserError(f"{path} does not hold the weights of {self._name}: it has no {missing[0]}")
        return sha256(path)

    def _features(self, images: Tensor) -> Tensor:
        x = ((images - self._mean) / self._std).contiguous(memory_format=torch.channels_last)
        return self._network(F.interpolate(x, self._size, mode="bilinear", antialias=True))
