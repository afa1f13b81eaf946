"""The Inception network behind FID: torch-fidelity's, with the weights of 2015 and no others."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from relfast.scores.network import Network
from relfast.system.downloads import fetched, sha256
from relfast.system.errors import UserError

URL = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
SHA256, BYTES = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2", 95_628_359


class Inception(Network):
    flops, width = 11.4e9, 2048

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def load(self, weights: Path | None) -> str:
        # torch-fidelity unpickles the file, so the digest is also what keeps a file from running code.
        if weights and sha256(weights) != SHA256:
            raise UserError(f"{weights} is not the standard Inception, so it gives no FID. That is {URL}")
        try:
            path = weights or fetched(URL, SHA256, BYTES)
            from torch_fidelity.feature_extractor_inceptionv3 import BasicConv2d, FeatureExtractorInceptionV3
        except UserError as error:
            raise UserError(f"{error}. --metric-weights takes FID's weights as a file") from None
        except ImportError:
            raise UserError("FID needs torch-fidelity. Run: pip install torch-fidelity") from None
        with torch.random.fork_rng(devices=[]):
            network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], str(path))
        for unit in [module for module in network.modules() if isinstance(module, BasicConv2d)]:
            unit.conv, unit.bn = fuse_conv_bn_eval(unit.conv, unit.bn), nn.Identity()
        self._network = network.to(self.device, memory_format=torch.channels_last)
        return SHA256

    def _features(self, images: Tensor) -> Tensor:
        return self._network(images)[0]

    def logits(self, features: Tensor) -> Tensor:
        """Without the biases, as the Inception Score has always been computed."""
        return features @ self._network.fc.weight.T.to(features.device)
