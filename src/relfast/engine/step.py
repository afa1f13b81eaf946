"""Runs the algorithm on a device, over ranks and micro-batches, and holds its state.

The host never reads from a step, so that it can be replayed from a CUDA graph.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from relfast.engine import algorithm, half, micro_batches
from relfast.engine.algorithm import Result, Update, critic_update, generator_update
from relfast.engine.batch import Batch, Batches
from relfast.engine.features import Features
from relfast.engine.gan import Gan, Losses, Scales
from relfast.engine.history import History
from relfast.engine.network import Network
from relfast.engine.objective import Objective, Terms
from relfast.engine.optimiser import Optimiser
from relfast.engine.trainable import Trainable
from relfast.ops import convolutions, extension
from relfast.system import seeding
from relfast.system.feed import Feed
from relfast.system.world import ALONE, World

# From a first step and a count, to a row for each step: the critic's and the generator's learning rates, what
# multiplies the penalty, and how far the generator's average moves.
Schedule = Callable[[int, int], np.ndarray]


class Step:
    """Call `seek(n)` and then the step itself. `batches` gives a batch for each of the `updates`."""

    def __init__(
        self,
        generator: Network,
        critic: Network,
        batches: Batches,
        objective: Objective,
        schedule: Schedule,
        *,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        updates: Sequence[Update] = (critic_update, generator_update),
        generator_optimiser: Optimiser = Optimiser(),  # noqa: B008 - It is immutable.
        critic_optimiser: Optimiser = Optimiser(),  # noqa: B008
        features: Network | None = None,
        averaged: bool = True,
        micro_batch: int | None = None,
        seed: int = 0,
        world: World = ALONE,
    ) -> None:
        self.batches, self.device, self.dtype, self.world = batches, device, dtype, world
        self._updates, self._seed, self._number = updates, seed, 0
        self.is_midway = False  # Whether a step has begun and not ended, so that the state must not be saved.
        extension.available(device.type)  # Its trial of a kernel is no part of a step.
        self.generator = Trainable(generator, generator_optimiser, dtype, device, averaged)
        self.critic = Trainable(critic, critic_optimiser, dtype, device)
        self.history = History(objective.names, batches.size, device)
        self.schedule = Feed(schedule, device)
        self._parts = micro_batches.count(batches.size // world.size, micro_batch)

        networks = [generator, critic, *([features] if features else [])]
        self._is_random = any(network.may_be_random for network in networks)
        self.untraceable = next((network.untraceable for network in networks if network.untraceable), None)
        stage = Features(features, dtype, device, packed=not critic.has_heads) if features else None
        size = batches.size // world.size // self._parts
        with self.rehearsal():  # It tries the critic.
            self.gan = Gan(self.generator, self.critic, stage, batches, objective, dtype, size, world)
        self.differentiate: Callable[..., Result] = half.adapted(self._differentiate, dtype, device)
        self._logits = half.adapted(micro_batches.logits, dtype, device)
        self._in_float32_on_cpu = device.type == "cpu" and half.multiplies_in_float32(dtype, device)

    def _reseed(self, *place: int) -> None:
        """A network's random numbers follow from the step's number, so a checkpoint needs no random state."""
        if self._is_random:
            seeding.seed([self._seed, self._number, self.world.rank, *place, len(place)], self.device)

    def seek(self, step: int) -> None:
        self._number = step
        for table in (self.batches, self.schedule, self.history):
            table.seek(step)
        self._reseed()

    @torch.enable_grad()
    def _differentiate(self, update: Update, batch: Batch, scales: Scales, losses: Losses | None) -> Result:
        return update(self.gan, batch, scales, losses)

    @torch.no_grad()
    def __call__(self) -> None:
        self.is_midway = True
        terms: Terms = {}
        logits: list[Tensor] = []
        turns = iter(range(len(self._updates)))

        def backward(update: Update, batch: Batch, penalty_weight: Tensor) -> None:
            losses, shares = self._accumulate(
                update, batch, self._scales(update, penalty_weight), next(turns)
            )
            terms.update(losses.terms, **shares)
            if update is not generator_update:
                logits[:] = losses.mean_logits

        updates = zip(self._updates, self.batches.draw(), strict=True)
        with convolutions.faster() if self._in_float32_on_cpu else contextlib.nullcontext():
            algorithm.step(self.gan, updates, self.schedule.next(), backward)
        self.history.record(terms, *logits)
        self.is_midway = False

    def _scales(self, update: Update, penalty_weight: Tensor) -> Scales:
        generator = None if update is critic_update else self.generator.loss_scale
        if update is generator_update:
            return Scales(None, generator, None)
        return Scales(self.critic.loss_scale, generator, penalty_weight * self.critic.loss_scale)

    def _accumulate(self, update: Update, batch: Batch, scales: Scales, turn: int) -> tuple[Losses, Terms]:
        """Leave the whole batch's gradients with the networks. Returns what there is to log."""
        parts, losses, shares = [batch], None, Terms()
        if self._parts > 1:
            parts = [batch.part(number, self._parts) for number in range(self._parts)]
            real, fake = self._logits(self.gan, update, parts, lambda number: self._reseed(turn, number))
            losses = self.gan.losses(real, fake, scales)
        for number, part in enumerate(parts):
            if losses:
                self._reseed(turn, number)
            result = self.differentiate(update, part, scales, losses and losses.part(number, len(parts)))
            pairs = ((self.critic, result.critic), (self.generator, result.generator))
            updated = [(network, gradients) for network, gradients in pairs if gradients]
            for network, gradients in updated:
                network.collect(gradients.parameters, add=number > 0)
                for name, share in gradients.shares.items():
                    shares[name] = shares[name] + share if number else share
        for network, _ in updated:
            self.world.sum_(network.gradient)
        if shares and self.world.size > 1:
            shares = dict(zip(shares, self.world.sum_(torch.stack(list(shares.values()))), strict=True))
        return result.losses, shares

    @property
    def reseeds_midway(self) -> bool:
        """Each micro-batch is computed twice with the same random numbers, which a graph cannot do."""
        return self._is_random and self._parts > 1

    def skipped(self) -> bool:
        """Whether either network's last update was skipped. This waits for the device."""
        return bool(self.critic.skipped + self.generator.skipped)

    def skipped_updates(self, done: int) -> int:
        """How many updates of the first `done` steps had a gradient that was not finite."""
        planned = sum(2 if update is algorithm.one_pass_update else 1 for update in self._updates)
        return done * planned - self.critic.updates - self.generator.updates

    def state(self) -> dict[str, Tensor]:
        """The live tensors that, with the step's number, decide everything that follows."""
        parts = {"critic": self.critic.state(), "generator": self.generator.state()}
        if self.generator.average is not None:
            parts["average"] = self.generator.views(self.generator.average)
        state = {f"{part}.{name}": x for part, tensors in parts.items() for name, x in tensors.items()}
        return state | {"history": self.history.rows}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Copy a state in. Every tensor stays where it is, so a captured graph stays valid."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.is_midway = False
        self.critic.refresh()
        self.generator.refresh()

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        """Take some of the state's tensors from another run."""
        self.load(self.state() | dict(weights))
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
