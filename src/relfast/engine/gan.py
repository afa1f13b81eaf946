"""The two networks with their data and objective, in the pieces that `algorithm.py` puts together.

A gradient has three phases: the logits, the losses' gradients at them, and the backward pass. Only the middle
one needs the whole batch, so the others can be split over ranks and micro-batches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relfast.engine.batch import Batch, Batches
from relfast.engine.features import Features
from relfast.engine.judges import Judge, Passes
from relfast.engine.objective import Objective, Terms, total
from relfast.engine.trainable import Trainable
from relfast.losses import arguments
from relfast.losses.twice import map_tensors
from relfast.ops.critic_pass import examine
from relfast.system.world import World


class Scales(NamedTuple):
    """What multiplies each part of the gradients. None for a network that is not being updated."""

    critic: Tensor | None  # float16's loss scales.
    generator: Tensor | None
    penalty: Tensor | None  # The critic's loss scale, times the penalty's weight.


class Losses(NamedTuple):
    """The whole batch's losses, and their gradients at the logits of a part of it, for each head."""

    terms: Terms
    mean_logits: list[Tensor]  # Of each real sample, and of each fake.
    of_critic: list[Tensor]  # The reals' gradients, stacked on the fakes'.
    of_generator: list[Tensor]  # At the fakes.

    def part(self, number: int, parts: int) -> "Losses":
        return self._replace(
            of_critic=[w.chunk(parts, 1)[number] for w in self.of_critic],
            of_generator=[w.chunk(parts)[number] for w in self.of_generator],
        )


class Gradients(NamedTuple):
    """Of some parameters, with these samples' shares of the terms that are means over the batch."""

    parameters: tuple[Tensor, ...]
    shares: Terms


def _mean_logit(heads: Sequence[Tensor]) -> Tensor:
    means = [head if head.ndim == 1 else head.flatten(1).mean(1) for head in heads]
    return means[0] if len(means) == 1 else torch.stack(means).mean(0)


class Gan:
    def __init__(
        self,
        generator: Trainable,
        critic: Trainable,
        features: Features | None,
        batches: Batches,
        objective: Objective,
        dtype: torch.dtype,
        part_size: int,
        world: World,
    ) -> None:
        self.generator, self.critic, self.objective = generator, critic, objective
        self._features, self._batches, self._world = features, batches, world
        self._noise_dtype = generator.network.input_dtype(dtype)
        self._image_dtype = (features or critic).network.input_dtype(dtype)
        # A module of someone else's may need its usual batch, as minibatch deviation does.
        example = batches.example(max(2, part_size) if critic.network.autocast else 2)
        parts: list[tuple[Callable[..., Any], list]] = [(critic, critic.parameters)]
        if critic.network.has_heads:
            parts = [(head, list(head.parameters())) for head in critic.module.children()]
        self.judges = []
        for (part, parameters), view in zip(parts, self.reals(example), strict=True):
            logits = partial(self._logits_of, part)
            self.judges.append(Judge(logits, parameters, examine(logits, view, [example.labels])))

    def generate(self, batch: Batch) -> Tensor:
        return self.generator(batch.noise.to(self._noise_dtype), batch.labels)

    def _views(self, images: Tensor) -> list[Tensor]:
        return self._features(images) if self._features else [images]

    def reals(self, batch: Batch) -> list[Tensor]:
        """What each judge is given: the augmented images, or features of them."""
        return self._views(self._batches.reals(batch, self._image_dtype))

    def fakes(self, batch: Batch, generated: Tensor) -> list[Tensor]:
        return self._views(self._batches.fakes(batch, generated.to(self._image_dtype)))

    def _logits_of(self, part: Callable[..., Any], x: Tensor, labels: Tensor | None) -> list[Tensor]:
        output = part(self._features.unpacked(x) if self._features else x, labels)
        return map_tensors(arguments.widen, arguments.flatten(output))

    def logits(self, views: list[Tensor], labels: Tensor | None) -> list[Tensor]:
        return [x for judge, view in zip(self.judges, views, strict=True) for x in judge.logits(view, labels)]

    def critic_pass(self, batch: Batch, fakes: list[Tensor], one_pass: bool = False) -> Passes:
        return Passes(self.judges, self.reals(batch), fakes, batch, self.objective.penalty, one_pass)

    @torch.enable_grad()
    def losses(self, real: list[Tensor], fake: list[Tensor], scales: Scales) -> Losses:
        """From this rank's logits."""
        pairs = [self._world.gathered(r.detach(), f.detach()) for r, f in zip(real, fake, strict=True)]
        real, fake = [r for r, _ in pairs], [f for _, f in pairs]
        mean_logits, terms, of_critic, of_generator = [_mean_logit(real), _mean_logit(fake)], {}, [], []
        fake = [f.detach().requires_grad_() for f in fake]
        if scales.critic is not None:
            leaves = [r.detach().requires_grad_() for r in real]
            terms = self.objective.of_critic(leaves, fake)
            w = torch.autograd.grad(total(terms), [*leaves, *fake], scales.critic)
            of_critic = [torch.stack(w[head :: len(real)]) for head in range(len(real))]
        if scales.generator is not None:
            generator_terms = self.objective.of_generator(real, fake)
            of_generator = list(torch.autograd.grad(total(generator_terms), fake, scales.generator))
            terms |= generator_terms
        losses = Losses(map_tensors(Tensor.detach, terms), mean_logits, of_critic, of_generator)
        return losses.part(self._world.rank, self._world.size)

    def critic_backward(
        self, forward: Passes, losses: Losses, scales: Scales
    ) -> tuple[Gradients, list[Tensor]]:
        """Of the loss and the penalty. After `one_pass`, also those of the generator's loss at the fakes."""
        assert scales.penalty is not None
        share = len(forward.real[0]) / self._batches.size
        found = forward.gradients(losses.of_critic, scales.penalty, losses.of_generator, share)
        return Gradients(found.parameters, found.shares), found.at_fakes

    def generator_backward(
        self, generated: Tensor, outputs: list[Tensor], of_outputs: list[Tensor], scales: Scales
    ) -> Gradients:
        """From the loss's gradients at some outputs that depend on the images, and the images' own terms."""
        share = len(outputs[0]) / self._batches.size
        shares = {name: term * share for name, term in self.objective.of_images(generated).items()}
        if shares:
            assert scales.generator is not None
            outputs, of_outputs = [*outputs, total(shares)], [*of_outputs, scales.generator]
        found = torch.autograd.grad(outputs, self.generator.parameters, of_outputs, materialize_grads=True)
        return Gradients(found, map_tensors(Tensor.detach, shares))
