"""A generator that is ready to draw pictures."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from relfast import models
from relfast.errors import UserError
from relfast.models.architecture import Architecture

_PIXELS_PER_BATCH = 2**17
_CALIBRATION_IMAGES, _CALIBRATION_BATCH = 512, 32
_CALIBRATION_SEED = 2**40


class Sampler(nn.Module):
    """Maps N×noise standard normals to N×C×H×W images in [−1, 1]. No image depends on the others."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        with torch.random.fork_rng(devices=[]):
            self.network = models.build_generator(architecture)
        self._norms = []
        for name, layer in self.network.named_children():
            if isinstance(layer, nn.BatchNorm2d):
                self._norms.append(nn.BatchNorm2d(layer.num_features, momentum=None))
                self.network.set_submodule(name, self._norms[-1])
        self.to(memory_format=torch.channels_last).eval().requires_grad_(False)

    def forward(self, noise: Tensor) -> Tensor:
        return self.network(noise)

    @torch.no_grad()
    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Take a generator's weights from training, and measure batch norm's statistics for them."""
        for name, parameter in self.network.named_parameters():
            parameter.copy_(weights[name])
        if self._norms:
            for norm in self._norms:
                norm.train().reset_running_stats()
            for noise in self._noise(_CALIBRATION_IMAGES, _CALIBRATION_SEED, _CALIBRATION_BATCH):
                self(noise)
            self.eval()

    def _noise(self, count: int, seed: int, batch: int) -> Iterator[Tensor]:
        # Unlike torch's, numpy's first n numbers do not depend on how many are drawn, or on the device.
        stream = np.random.default_rng(seed)
        like = next(self.parameters())
        for start in range(0, count, batch):
            shape = (min(batch, count - start), self.architecture.noise)
            yield torch.from_numpy(stream.standard_normal(shape, np.float32)).to(like)

    @torch.no_grad()
    def batches(self, count: int, seed: int = 0) -> Iterator[Tensor]:
        """The images of `sample`, a batch at a time."""
        if count < 1 or seed < 0:
            raise UserError(f"the count must be at least 1 and the seed at least 0, not {count} and {seed}")
        width, height = self.architecture.size
        for noise in self._noise(count, seed, max(1, _PIXELS_PER_BATCH // (width * height))):
            yield self(noise).add(1).mul(127.5).round().to(torch.uint8).contiguous()

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """The first `count` images of this seed, as uint8, N×C×H×W."""
        return torch.cat(list(self.batches(count, seed)))
