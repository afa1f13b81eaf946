"""A generator that is ready to draw pictures."""

import operator
import unicodedata
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from relfast import models
from relfast.models.architecture import Architecture
from relfast.models.layers import latent
from relfast.system.errors import UserError, unknown

Inputs = tuple[Tensor, Tensor | None]
_MOST_TRUNCATION = 2
_CALIBRATION_IMAGES, _CALIBRATION_BATCH = 512, 32
_CALIBRATION_SEED = 2**40


def _number(name: str) -> int | None:
    return int(name) if name.isdecimal() else None


class Sampler(nn.Module):
    """Maps N×noise standard normals, and N labels if it has classes, to N×C×H×W images in [−1, 1].

    No image depends on the others. `classes` holds each class's name and its number of training images.
    """

    def __init__(self, architecture: Architecture, classes: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.classes = dict(classes or {str(label): 1 for label in range(architecture.classes)})
        with torch.random.fork_rng(devices=[]):
            self.network = models.build_generator(architecture)
        self._norms = []
        for name, layer in list(self.network.named_modules()):
            if isinstance(layer, nn.BatchNorm2d):
                self._norms.append(nn.BatchNorm2d(layer.num_features, momentum=None))
                self.network.set_submodule(name, self._norms[-1])
        self.to(memory_format=torch.channels_last).eval().requires_grad_(False)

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
        return self.network(latent(self.architecture, noise, labels))

    @torch.no_grad()
    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Take a generator's weights from training, and measure batch norm's statistics for them."""
        for name, parameter in self.network.named_parameters():
            parameter.copy_(weights[name])
        if self._norms:
            for norm in self._norms:
                norm.train().reset_running_stats()
            for inputs in self.inputs(_CALIBRATION_IMAGES, _CALIBRATION_SEED, batch=_CALIBRATION_BATCH):
                self(*inputs)
            self.eval()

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
        return self(noise, labels).add(1).mul(127.5).round().to(torch.uint8).contiguous()

    def sample(
        self, count: int, seed: int = 0, label: int | str | None = None, truncation: float = 1
    ) -> Tensor:
        """The first `count` images of this seed, as uint8, N×C×H×W.

        `label` is a class's name or number; without it, classes come as often as in the data. `truncation`
        multiplies the noise: below 1, the images are more typical and less varied.
        """
        return torch.cat([self.draw(*inputs) for inputs in self.inputs(count, seed, label, truncation)])
