"""A generator that is ready to draw pictures."""

import operator
import unicodedata
import zlib
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from relfast import models
from relfast.models.architecture import Architecture
from relfast.system import modules, seeding
from relfast.system.errors import UserError, unknown

Inputs = tuple[Tensor, Tensor | None]
_MOST_TRUNCATION = 2
_CALIBRATION_IMAGES, _CALIBRATION_BATCH = 512, 32
_CALIBRATION_SEED = 2**40
_OWN_BATCH = 64
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _has_singular_vector(layer: nn.Module) -> bool:
    """As both of torch's spectral norms do, and in training mode they refine it."""
    return any(name.endswith("_u") for name, _ in layer.named_buffers(recurse=False))


def _track_statistics(norm: nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) -> None:
    """As a plain mean over the batches that it sees."""
    if norm.running_mean is None:
        norm.running_mean, norm.running_var = torch.zeros(norm.num_features), torch.ones(norm.num_features)
        norm.num_batches_tracked = torch.tensor(0)
    norm.track_running_stats, norm.momentum = True, None


def _number(name: str) -> int | None:
    return int(name) if name.isdecimal() else None


class Sampler(nn.Module):
    """Maps N×noise standard normals, and N labels if it has classes, to N×C×H×W images in [−1, 1].

    No image depends on the others. `classes` holds each class's name and its number of training images.
    """

    def __init__(
        self,
        architecture: Architecture,
        classes: Mapping[str, int] | None = None,
        network: nn.Module | None = None,
    ) -> None:
        """`network` is a generator that is not relfast's. It is copied."""
        super().__init__()
        self.architecture, self._is_own = architecture, network is not None
        self.classes = dict(classes or {str(label): 1 for label in range(architecture.classes)})
        with torch.random.fork_rng(devices=[]):
            self.network = (
                models.build_generator(architecture) if network is None else modules.frozen_copy(network)
            )
        # A layer that its owner keeps in evaluation mode also keeps its statistics.
        live = [layer for layer in self.network.modules() if layer.training or not self.network.training]
        self._norms = [
            layer
            for layer in self.network.modules()
            if isinstance(layer, _BATCH_NORMS) and (layer in live or layer.running_mean is None)
        ]
        self._spectral = [layer for layer in live if _has_singular_vector(layer)]
        self.needs_statistics = any(norm.running_mean is None for norm in self._norms)
        for norm in self._norms:
            _track_statistics(norm)
        for tensor in (*self.parameters(), *self.buffers()):
            is_ours = tensor.ndim == 4 and not self._is_own
            tensor.data = tensor.data.clone(
                memory_format=torch.channels_last if is_ours else torch.contiguous_format
            )
        self.float().eval().requires_grad_(False)

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        if (labels is None) == bool(self.classes):
            raise UserError(f"this generator takes {'labels' if self.classes else 'no labels'}")
        if labels is not None and labels.ndim == 1 and not torch.compiler.is_compiling():
            wrong = labels[(labels < 0) | (labels >= len(self.classes))]
            if len(wrong):
                raise UserError(
                    f"labels go from 0 to {len(self.classes) - 1}, and one is {wrong[0]}. "
                    "`generator.label(name)` gives a class's"
                )
        return self.network(noise) if labels is None else self.network(noise, labels)

    @torch.no_grad()
    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Take a generator's weights and buffers from training, and measure its norms' statistics."""
        for name, tensor in modules.tensors(self.network).items():
            if name in weights:
                tensor.copy_(weights[name])
        if not self._norms and not self._spectral:
            return
        for layer in (*self._norms, *self._spectral):
            layer.training = True
        for norm in self._norms:
            norm.reset_running_stats()
        try:
            with seeding.seeded([_CALIBRATION_SEED], self.device) if self._is_own else nullcontext():
                for inputs in self.inputs(_CALIBRATION_IMAGES, _CALIBRATION_SEED, batch=_CALIBRATION_BATCH):
                    self(*inputs)
        finally:
            self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def label(self, name: int | str) -> int:
        """What `forward` takes for the class of this name or number: its place in `classes`."""
        if not self.classes:
            raise UserError("this generator has no classes: it was trained without --conditional")
        names, text = list(self.classes), name if isinstance(name, str) else str(operator.index(name))
        for same in (str, partial(unicodedata.normalize, "NFC"), _number):
            found = [label for label, each in enumerate(names) if same(each) == same(text) is not None]
            if len(found) == 1:
                return found[0]
        # A number is a place only if no class's own number could be taken for a place.
        places = range(len(names))
        if _number(text) in places and not any(_number(each) in places for each in names):
            return int(text)
        raise unknown("class", text, names)

    def inputs(
        self, count: int, seed: int, label: int | str | None = None, truncation: float = 1, batch: int = 0
    ) -> Iterator[Inputs]:
        """The noise and the labels behind `sample`, a batch at a time."""
        if count < 1 or seed < 0:
            raise UserError(f"the count must be at least 1 and the seed at least 0, not {count} and {seed}")
        if not 0 <= truncation <= _MOST_TRUNCATION:
            raise UserError(f"the truncation must be from 0 to {_MOST_TRUNCATION}, not {truncation}")
        shares = np.array(list(self.classes.values()), float)
        if label is not None:
            shares = np.arange(len(shares)) == self.label(label)
        # Unlike torch's, numpy's first n numbers do not depend on how many are drawn, or on the device.
        stream, label_stream = np.random.default_rng(seed), np.random.default_rng([seed, 1])
        like, batch = next(self.parameters()), batch or self.architecture.size.batch
        for start in range(0, count, batch):
            n = min(batch, count - start)
            noise = stream.standard_normal((n, self.architecture.noise), np.float32) * truncation
            labels = label_stream.choice(len(shares), n, p=shares / shares.sum()) if self.classes else None
            yield (
                torch.from_numpy(noise).to(like),
                None if labels is None else torch.from_numpy(labels).to(like.device),
            )

    @torch.no_grad()
    def draw(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """The images as uint8."""
        images = self._repeatably(noise, labels) if self._is_own else self(noise, labels)
        return images.add(1).mul(127.5).round().clamp(0, 255).to(torch.uint8).contiguous()

    def _repeatably(self, noise: Tensor, labels: Tensor | None) -> Tensor:
        """A network may draw noise of its own. That is seeded by its input, and batches are filled up."""
        size, parts = min(_OWN_BATCH, self.architecture.size.batch), []
        for start in range(0, len(noise), size):
            rows = torch.arange(start, start + size, device=noise.device).clamp(max=len(noise) - 1)
            with seeding.seeded([zlib.crc32(noise[start].double().cpu().numpy().data)], self.device):
                parts.append(self(noise[rows], None if labels is None else labels[rows]))
        return torch.cat(parts)[: len(noise)]

    def sample(
        self, count: int, seed: int = 0, label: int | str | None = None, truncation: float = 1
    ) -> Tensor:
        """The first `count` images of this seed, as uint8, N×C×H×W.

        `label` is a class's name or number; without it, classes come as often as in the data. `truncation`
        multiplies the noise: below 1, the images are more typical and less varied.
        """
        return torch.cat([self.draw(*inputs) for inputs in self.inputs(count, seed, label, truncation)])
