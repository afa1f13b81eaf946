"""The paper's step (Algorithms 1 and 2), for every device. It never reads a value back to the host."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relfast import models
from relfast.config import Recipe
from relfast.data.resident import Resident
from relfast.feed import Feed
from relfast.names import CustomLoss
from relfast.ops import extension
from relfast.training.gradients import CriticResult, GeneratorResult, Gradients
from relfast.training.history import History
from relfast.training.trainable import Trainable

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_LONGEST_HALF_LIFE = 500_000  # Images, as in StyleGAN2-ADA.


def schedule(recipe: Recipe, start: int, count: int) -> np.ndarray:
    """For each step: the two learning rates, and how far the average moves."""
    steps = np.arange(start, start + count)
    decay = (1 - recipe.lr_decay) ** steps
    half_life = np.clip(recipe.average * steps, 1e-3, _LONGEST_HALF_LIFE / recipe.batch_size)
    columns = [recipe.lr_critic * decay, recipe.lr_generator * decay, 1 - 0.5 ** (1 / half_life)]
    return np.stack(columns, 1).astype(np.float32)


class Draws(NamedTuple):
    """A step's random inputs, each with a row for each update: the critic's, then the generator's."""

    images: Tensor
    noise: Tensor
    mix: Tensor


class Step:
    """Call `seek(n)` and then the step itself, which may be replayed from a graph."""

    def __init__(
        self,
        recipe: Recipe,
        images: np.ndarray,
        device: torch.device,
        *,
        custom_loss: CustomLoss | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.recipe, self.device = recipe, device
        extension.available(device.type)  # Its trial of a kernel is no part of a step.
        dtype = dtype or DTYPES[recipe.precision]
        generator, critic = models.build(recipe, recipe.seed)
        self.generator = Trainable(generator, recipe, recipe.generator_norm == "spectral", dtype, device)
        self.critic = Trainable(critic, recipe, recipe.critic_norm == "spectral", dtype, device)
        self._average = self.generator.effective().clone() if recipe.average else None

        gradients = Gradients(generator, critic, recipe, custom_loss or recipe.base_loss)
        self.critic_gradients: Callable[..., CriticResult] = gradients.critic
        self.generator_gradients: Callable[..., GeneratorResult] = gradients.generator

        self._real_batches = (
            recipe.critic_updates + recipe.generator_updates * gradients.generator_needs_reals
        )
        self.images_per_step = self._real_batches * recipe.batch_size * recipe.pack
        self._data = Resident(images, self.images_per_step, recipe.seed, device)
        self._schedule = Feed(lambda start, count: schedule(recipe, start, count), device)
        self.history = History(recipe.batch_size, device)
        self.random = torch.Generator(device)
        self._first_seed = int(np.random.default_rng(recipe.seed).integers(2**62))

    def seek(self, step: int) -> None:
        # A step's randomness follows from its number, so a checkpoint needs no generator's state.
        self.random.manual_seed(self._first_seed + step)
        self._data.seek(step)
        self._schedule.seek(step)
        self.history.seek(step)

    def draw(self) -> Draws:
        r = self.recipe
        noise = (r.critic_updates + r.generator_updates, r.batch_size * r.pack, r.noise)
        return Draws(
            self._data.next().unflatten(0, (self._real_batches, -1)),
            torch.randn(noise, generator=self.random, device=self.device),
            torch.rand((r.critic_updates, r.batch_size), generator=self.random, device=self.device),
        )

    @torch.no_grad()
    def __call__(self) -> None:
        images, noise, mix = self.draw()
        lr_critic, lr_generator, average_rate = self._schedule.next()
        for i in range(self.recipe.critic_updates):
            critic = self.critic_gradients(images[i], noise[i], mix[i])
            self.critic.update(critic.gradients, lr_critic)
        for i in range(self.recipe.critic_updates, len(noise)):
            # A generator loss that ignores the reals has drawn none, and is given the critic's.
            generator = self.generator_gradients(images[min(i, len(images) - 1)], noise[i])
            self.generator.update(generator.gradients, lr_generator)
        if self._average is not None:
            self._average.lerp_(self.generator.effective(), average_rate)
        self.history.record(critic.loss, generator.loss, critic.penalty, critic.real, critic.fake)

    def skipped(self) -> bool:
        """Whether either network's last update was skipped. This waits for the device."""
        return bool(self.critic.skipped + self.generator.skipped)

    def skipped_updates(self, done: int) -> int:
        """How many updates of the first `done` steps had a gradient that was not finite."""
        planned = done * (self.recipe.critic_updates + self.recipe.generator_updates)
        return planned - self.critic.updates - self.generator.updates

    def sampling_weights(self) -> dict[str, Tensor]:
        """The generator to score and to save: the average, if the recipe keeps one."""
        return self.generator.views(self.generator.effective() if self._average is None else self._average)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that, with the step's number, decide everything that follows."""
        parts = {"critic": self.critic.state(), "generator": self.generator.state()}
        if self._average is not None:
            parts["average"] = self.generator.views(self._average)
        state = {f"{part}.{name}": x for part, tensors in parts.items() for name, x in tensors.items()}
        return state | {"history": self.history.rows}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Copy a state in. Every tensor stays where it is, so a captured graph stays valid."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.critic.refresh()
        self.generator.refresh()

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Steps that are taken inside leave no trace."""
        before = {name: tensor.clone() for name, tensor in self.state().items()}
        try:
            yield
        finally:
            self.load(before)
