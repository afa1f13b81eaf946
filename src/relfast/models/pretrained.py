"""A pretrained network's weights, from the model hub or from a file."""

import pickle
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from relfast.system.downloads import offline, sha256
from relfast.system.errors import UserError


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())  # Its own reader takes only paths in UTF-8.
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


def downloaded(name: str, repository: str, advice: str) -> Path:
    """Fetched here because timm would fall back on pickled weights, and ignore RELFAST_OFFLINE."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors", local_files_only=offline()))
    except Exception as error:  # The hub's client raises many kinds, from more than one HTTP library.
        cause = "they are not cached, and RELFAST_OFFLINE is set" if offline() else str(error).splitlines()[0]
        raise UserError(f"cannot get the weights of {name}: {cause}. {advice}") from None


def load(network: nn.Module, path: Path, name: str) -> str:
    """Returns the file's SHA-256. The file may hold more than the network, such as a classifier."""
    tensors = _tensors(path)
    try:
        missing = network.load_state_dict(tensors, strict=False).missing_keys
    except RuntimeError:
        raise UserError(f"{path} does not hold the weights of {name}: the shapes differ") from None
    if missing:
        raise UserError(f"{path} does not hold the weights of {name}: it has no {missing[0]}")
    return sha256(path)
