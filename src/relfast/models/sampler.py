"""A generator that is ready to draw pictures."""

import operator
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from relfast import models
from relfast.models import noise_paths
from relfast.models.architecture import Architecture
from relfast.system import hardware, modules, seeding
from relfast.system.errors import UserError, unknown

Inputs = tuple[Tensor, Tensor | None]
_MOST_TRUNCATION = 2
_CALIBRATION_IMAGES, _CALIBRATION_BATCH = 512, 32
_CALIBRATION_SEED, _TYPICAL_SEED = 2**40, 2**41
# For each class's typical image. With many classes there are fewer, so that all of them take little time.
_FEWEST_CANDIDATES, _MOST_CANDIDATES, _ALL_CANDIDATES = 16, 256, 2**14
_OWN_BATCH, _LARGEST_BATCH = 64, 512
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


def joined(batches: Iterable[Inputs]) -> Inputs:
    noise, labels = zip(*batches, strict=True)
    return torch.cat(noise), None if labels[0] is None else torch.cat(labels)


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
        self._typical: dict[int, Tensor] = {}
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

    def _check_labels(self, labels: Tensor | None) -> None:
        if (labels is None) == bool(self.classes):
            raise UserError(f"this generator takes {'labels' if self.classes else 'no labels'}")
        if labels is not None and labels.ndim == 1 and not torch.compiler.is_compiling():
            wrong = labels[(labels < 0) | (labels >= len(self.classes))]
            if len(wrong):
                raise UserError(
                    f"labels go from 0 to {len(self.classes) - 1}, and one is {wrong[0]}. "
                    "`generator.label(name)` gives a class's"
                )

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        self._check_labels(labels)
        return self.network(noise) if labels is None else self.network(noise, labels)

    @torch.no_grad()
    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Take a generator's weights and buffers from training, and measure its norms' statistics."""
        self._typical.clear()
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

    @property
    def batch(self) -> int:
        """How many images to draw at once."""
        a = self.architecture
        if self.device.type == "cpu":
            return a.size.batch  # Its caches favour small ones.
        # At most, four float32 maps of the generator's width are alive at the image's size.
        bytes_each = 16 * max(a.generator_width, a.channels) * a.size.width * a.size.height
        return hardware.scoring_batch(self.device, bytes_each, _LARGEST_BATCH)

    def inputs(
        self, count: int, seed: int, label: int | str | None = None, truncation: float = 1, batch: int = 0
    ) -> Iterator[Inputs]:
        """The noise and the labels behind `sample`, a batch at a time."""
        if count < 1 or seed < 0:
            raise UserError(f"the count must be at least 1 and the seed at least 0, not {count} and {seed}")
        shares = np.array(list(self.classes.values()), float)
        if label is not None:
            shares = np.arange(len(shares)) == self.label(label)
        # Unlike torch's, numpy's first n numbers do not depend on how many are drawn, or on the device.
        stream, label_stream = np.random.default_rng(seed), np.random.default_rng([seed, 1])
        like, batch = next(self.parameters()), batch or self.batch
        for start in range(0, count, batch):
            n, labels = min(batch, count - start), None
            noise = torch.from_numpy(stream.standard_normal((n, self.architecture.noise), np.float32))
            if self.classes:
                chosen = label_stream.choice(len(shares), n, p=shares / shares.sum())
                labels = torch.from_numpy(chosen).to(like.device)
            yield self.truncate(noise.to(like), truncation, labels), labels

    def noise(self, count: int = 1, seed: int = 0) -> Tensor:
        """The N×noise inputs behind the first `count` images of this seed."""
        return next(self.inputs(count, seed, batch=count))[0]

    def typical_noise(self, label: int = 0) -> Tensor:
        """What truncation pulls towards, for the class at this place. It follows from the weights alone."""
        if label not in self._typical:
            count = _ALL_CANDIDATES // max(1, len(self.classes))
            noise = self.noise(min(max(count, _FEWEST_CANDIDATES), _MOST_CANDIDATES), _TYPICAL_SEED)
            batches = (
                self.draw(part, torch.full([len(part)], label, device=self.device) if self.classes else None)
                for part in noise.split(self.batch)
            )
            self._typical[label] = noise[noise_paths.most_typical(batches)].clone()
        return self._typical[label]

    def truncate(self, noise: Tensor, truncation: float, labels: Tensor | None = None) -> Tensor:
        """The noise for more typical and less varied images. At 1 it is unchanged, and at 0 all are one."""
        if not 0 <= truncation <= _MOST_TRUNCATION:
            raise UserError(f"the truncation must be from 0 to {_MOST_TRUNCATION}, not {truncation}")
        if truncation >= 1:
            return truncation * noise
        self._check_labels(labels)
        typical = [self.typical_noise(label) for label in ([0] if labels is None else labels.tolist())]
        return noise_paths.truncated(noise, torch.stack(typical).to(noise), truncation)

    @torch.no_grad()
    def draw(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """The images as uint8, however many there are."""
        size = min(_OWN_BATCH, self.architecture.size.batch) if self._is_own else self.batch
        parts = []
        for start in range(0, len(noise), size):
            inputs = noise[start : start + size], None if labels is None else labels[start : start + size]
            images = self._repeatably(*inputs, size) if self._is_own else self(*inputs)
            parts.append(images.add(1).mul(127.5).round().clamp(0, 255).to(torch.uint8).contiguous())
        return torch.cat(parts)

    def _repeatably(self, noise: Tensor, labels: Tensor | None, size: int) -> Tensor:
        """A network may draw noise of its own. That is seeded by its input, and the batch is filled up."""
        rows = torch.arange(size, device=noise.device).clamp(max=len(noise) - 1)
        with seeding.seeded([zlib.crc32(noise[0].double().cpu().numpy().data)], self.device):
            return self(noise[rows], None if labels is None else labels[rows])[: len(noise)]

    def sample(
        self, count: int, seed: int = 0, label: int | str | None = None, truncation: float = 1
    ) -> Tensor:
        """The first `count` images of this seed, as uint8, N×C×H×W.

        `label` is a class's name or number; without it, classes come as often as in the data. A `truncation`
        below 1 gives more typical and less varied images.
        """
        return self.draw(*next(self.inputs(count, seed, label, truncation, batch=count)))
