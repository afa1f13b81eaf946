"""The baseline's step. It keeps its data on the device, so loading does not count against it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from relfast import reference
from relfast.losses.names import LOSSES, MIXED, PENALTIES
from relfast.models.sampler import Sampler
from relfast.recipes.config import Recipe
from relfast.stock import networks


class Stock:
    """Eager PyTorch, with the calls in the order of the author's script."""

    def __init__(self, recipe: Recipe, images: np.ndarray, device: torch.device, fused: bool = False) -> None:
        self.recipe, self.device = recipe, device
        torch.manual_seed(recipe.seed)
        self.generator = networks.generator(recipe).to(device)
        self.critic = networks.critic(recipe).to(device)
        self.images = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().to(device)
        self.critic_adam, self.generator_adam = (
            torch.optim.Adam(
                network.parameters(),
                lr,
                (recipe.beta1, recipe.beta2),
                weight_decay=recipe.weight_decay,
                fused=fused or None,
                capturable=fused and device.type == "cuda",
            )
            for network, lr in ((self.critic, recipe.lr_critic), (self.generator, recipe.lr_generator))
        )
        self.generate: Callable[[Tensor], Tensor] = self.generator
        self.judge: Callable[[Tensor], Tensor] = self.critic
        self.judge_twice: Callable[[Tensor], Tensor] = self.critic  # Its backward pass is differentiated.

    def pack(self, images: Tensor) -> Tensor:
        return images.unflatten(0, (-1, self.recipe.pack)).flatten(1, 2) if self.recipe.pack > 1 else images

    def reals(self) -> Tensor:
        indices = torch.randint(
            len(self.images), [self.recipe.batch_size * self.recipe.pack], device=self.device
        )
        return self.images[indices] / 127.5 - 1

    def noise(self) -> Tensor:
        return torch.randn(self.recipe.batch_size * self.recipe.pack, self.recipe.noise, device=self.device)

    def norms(self, logits: Tensor, x: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return torch.linalg.vector_norm(gradient, dim=(1, 2, 3))

    def update_critic(self, real: Tensor, noise: Tensor, mix: Tensor) -> None:
        r = self.recipe
        self.critic.requires_grad_(True).zero_grad()
        with torch.no_grad():
            batches = [self.pack(real).clone(), self.pack(self.generate(noise))]
        penalised = [i for i in PENALTIES[r.penalty].batches if i != MIXED] if r.penalty else []
        logits = [
            self.judge_twice(x.requires_grad_()) if i in penalised else self.judge(x)
            for i, x in enumerate(batches)
        ]
        loss = reference.discriminator_loss(logits[0], logits[1], r.base_loss, weight=r.loss_weight)
        for i in penalised:
            loss = loss + r.penalty_weight / 2 * self.norms(logits[i], batches[i]).square().mean()
        loss.backward()
        if r.penalty == "gp":
            mix = mix.view(-1, 1, 1, 1)
            x = (mix * batches[0] + (1 - mix) * batches[1]).requires_grad_()
            (r.penalty_weight * (self.norms(self.judge_twice(x), x) - 1).square().mean()).backward()
        self.critic_adam.step()

    def update_generator(self, real: Tensor | None, noise: Tensor) -> None:
        r = self.recipe
        self.critic.requires_grad_(False)
        self.generator.zero_grad()
        fake_logits = self.judge(self.pack(self.generate(noise)))
        real_logits = None if real is None else self.judge(self.pack(real))
        reference.generator_loss(real_logits, fake_logits, r.base_loss, weight=r.loss_weight).backward()
        self.generator_adam.step()

    def __call__(self) -> None:
        r = self.recipe
        for _ in range(r.critic_updates):
            self.update_critic(self.reals(), self.noise(), torch.rand(r.batch_size, device=self.device))
        for _ in range(r.generator_updates):
            self.update_generator(None if LOSSES[r.base_loss].form == "plain" else self.reals(), self.noise())

    def sampler(self) -> Sampler:
        """The standard CNN's generator in relfast's sampler, whose first map is channels-last."""
        weights = self.generator.state_dict()
        for name in ("0.weight", "0.bias"):
            weights[name] = weights[name].unflatten(0, (-1, *self.recipe.base)).movedim(0, 2).flatten(0, 2)
        sampler = Sampler(self.recipe).to(self.device)
        sampler.adopt(weights)
        return sampler
