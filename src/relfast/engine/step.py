"""The step, for every device: the paper's (Algorithms 1 and 2) or one pass. The host never reads from it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from relfast import models
from relfast.data import loaders
from relfast.data.images import Images
from relfast.data.order import Order
from relfast.engine import half
from relfast.engine.batch import CHANCES, Batch
from relfast.engine.gradients import Factors, Gradients, Result, Role
from relfast.engine.history import History
from relfast.engine.trainable import Trainable
from relfast.losses.names import CustomLoss
from relfast.ops import extension
from relfast.recipes.config import Recipe
from relfast.recipes.schedule import schedule
from relfast.system.feed import Feed
from relfast.system.world import ALONE, World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def micro_batches(samples: int, most: int | None) -> int:
    """The fewest equal parts of at most `most` samples."""
    return next(
        parts for parts in range(math.ceil(samples / (most or samples)), samples + 1) if not samples % parts
    )


class Step:
    """Call `seek(n)` and then the step itself, which may be replayed from a graph."""

    def __init__(
        self,
        recipe: Recipe,
        images: Images,
        device: torch.device,
        *,
        loader: str = "resident",
        micro_batch: int | None = None,
        world: World = ALONE,
        custom_loss: CustomLoss | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.recipe, self.device, self.world = recipe, device, world
        extension.available(device.type)  # Its trial of a kernel is no part of a step.
        self.dtype = dtype = dtype or DTYPES[recipe.precision]
        generator, critic = models.build(recipe, recipe.seed)
        self.generator = Trainable(generator, recipe, recipe.generator_norm == "spectral", dtype, device)
        self.critic = Trainable(critic, recipe, recipe.critic_norm == "spectral", dtype, device)
        self._average = self.generator.effective().clone() if recipe.average else None

        self.gradients = Gradients(generator, critic, recipe, custom_loss or recipe.base_loss, world)
        self.differentiate: Callable[..., Result] = half.adapted(self.gradients, dtype, device)
        self._logits = half.adapted(self.gradients.logits, dtype, device)
        self._parts = micro_batches(recipe.batch_size // world.size, micro_batch)
        self._roles: list[Role] = ["critic"] * recipe.critic_updates
        self._roles += ["generator"] * recipe.generator_updates
        if recipe.updates == "one-pass":
            self._roles = ["both"]

        self._real_batches = sum(
            r != "generator" or self.gradients.generator_needs_reals for r in self._roles
        )
        order = Order(recipe.seed, images.count, self._real_batches, recipe.batch_size * recipe.pack, world)
        self.images_per_step = order.per_step
        self._data = loaders.create(loader, images, order, device)
        self._labels = (
            Feed(lambda *span: images.labels[order.rows(*span)], device) if recipe.classes else None
        )
        self._schedule = Feed(lambda *span: schedule(recipe, *span), device)
        self.history = History(recipe.batch_size, device)
        self._no_penalty = torch.zeros(2, device=device)
        self._random = torch.Generator(device)
        self._first_seed = int(np.random.default_rng(recipe.seed).integers(2**62))
        updates, pictures = len(self._roles), recipe.batch_size * recipe.pack
        self._noise = torch.empty(updates, pictures, recipe.noise, device=device)
        self._mix = torch.empty(updates, recipe.batch_size, device=device)
        varied = recipe.augment != "none" or recipe.flip == "on"
        self._chances = torch.empty(updates, pictures, CHANCES, device=device) if varied else None

    def seek(self, step: int) -> None:
        # A step's randomness follows from its number, so a checkpoint needs no generator's state.
        # It is drawn here, as torch's versions differ in how a graph takes a generator.
        self._random.manual_seed(self._first_seed + step)
        self._noise.normal_(generator=self._random)
        for uniform in (self._mix, self._chances):
            if uniform is not None:
                uniform.uniform_(generator=self._random)
        for table in (self._data, self._labels, self._schedule, self.history):
            if table:
                table.seek(step)

    def draw(self) -> list[Batch]:
        """This rank's part of each update's batch. Every rank holds the random numbers of the whole."""

        def mine(whole: Tensor) -> Tensor:
            return whole[:, self.world.part(whole.shape[1])]

        images = self._data.next().unflatten(0, (self._real_batches, -1))
        labels = self._labels.next().view(self._real_batches, -1) if self._labels else None
        noise, mix = mine(self._noise), mine(self._mix)
        chances = None if self._chances is None else mine(self._chances)
        # A generator loss that ignores the reals has drawn none, and is given the critic's.
        rows = [min(i, self._real_batches - 1) for i in range(len(self._roles))]
        return [
            Batch(
                images[row],
                noise[i],
                mix[i],
                None if labels is None else labels[row],
                None if chances is None else chances[i],
            )
            for i, row in enumerate(rows)
        ]

    @torch.no_grad()
    def __call__(self) -> None:
        lr_critic, lr_generator, penalty_weight, average_rate = self._schedule.next()
        results = []
        for role, batch in zip(self._roles, self.draw(), strict=True):
            factors = Factors(self.critic.scale, self.generator.scale, penalty_weight * self.critic.scale)
            results.append(self._collect(role, batch, factors))
            for network, lr, idle in (
                (self.critic, lr_critic, "generator"),
                (self.generator, lr_generator, "critic"),
            ):
                if role != idle:
                    self.world.sum_(network.gradient)
                    network.update(lr)
        if self._average is not None:
            self._average.lerp_(self.generator.effective(), average_rate)
        critic, generator = results[self.recipe.critic_updates - 1], results[-1]
        real, fake, loss_d, loss_g = *critic.verdict[:3], generator.verdict.loss_g
        assert loss_d is not None and loss_g is not None  # noqa: PT018
        penalty = self._no_penalty if critic.penalty is None else self.world.sum_(critic.penalty)
        self.history.record(loss_d, loss_g, penalty, real, fake)

    def _collect(self, role: Role, batch: Batch, factors: Factors) -> Result:
        """Leave this rank's gradients with the networks. The rest of the result is returned."""
        parts, verdict, penalties = [batch], None, []
        if self._parts > 1:
            parts = [batch.part(number, self._parts) for number in range(self._parts)]
            real, fake = torch.cat([self._logits(part) for part in parts], 1)
            verdict = self.gradients.weigh(role, real, fake, factors)
        for number, part in enumerate(parts):
            result = self.differentiate(role, part, factors, verdict and verdict.part(number, len(parts)))
            for network, gradients in ((self.critic, result.critic), (self.generator, result.generator)):
                if gradients:
                    network.collect(gradients, add=number > 0)
            penalties += [] if result.penalty is None else [result.penalty]
        return Result(result.verdict, penalty=sum(penalties[1:], penalties[0]) if penalties else None)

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

    def start_from(self, state: Mapping[str, Tensor]) -> None:
        """Take another run's weights, and its average for the generator's. The classes may differ."""
        for name, tensor in self.state().items():
            averaged = name.replace("generator.weights.", "average.")
            theirs = state.get(averaged, state.get(name))
            if theirs is not None and ".weights." in name:
                shared = tuple(map(slice, map(min, tensor.shape, theirs.shape)))
                tensor[shared] = theirs[shared].to(tensor)
        for network in (self.critic, self.generator):
            if network.spectral:
                network.spectral.settle()
            network.refresh()

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Steps that are taken inside leave no trace."""
        before = {name: tensor.clone() for name, tensor in self.state().items()}
        try:
            yield
        finally:
            self.load(before)
