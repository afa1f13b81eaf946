"""An ordinary PyTorch trainer that takes only its loss and penalty from relfast. It learns a ring."""

import torch
from torch import Tensor, nn

import relfast


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def ring(count: int) -> Tensor:
    return 2 * nn.functional.normalize(torch.randn(count, 2)) + 0.05 * torch.randn(count, 2)


def train(steps: int = 2000, batch: int = 128) -> Tensor:
    """Returns points from the trained generator."""
    torch.manual_seed(0)
    generator, critic = mlp(8, 2), mlp(2, 1)
    generator_adam, critic_adam = (
        torch.optim.Adam(net.parameters(), 1e-3, (0.0, 0.9)) for net in (generator, critic)
    )
    for _ in range(steps):
        real, fake = ring(batch), generator(torch.randn(batch, 8))

        out = relfast.critic_loss(critic, real, fake, "rasgan-r1r2", penalty_weight=0.1)
        critic_adam.zero_grad()
        out.total.backward()
        critic_adam.step()

        loss = relfast.generator_loss(critic(real), critic(fake), "rasgan")
        generator_adam.zero_grad()
        loss.backward()
        generator_adam.step()
    return generator(torch.randn(1000, 8)).detach()


if __name__ == "__main__":
    radii = train().norm(dim=1)
    print(f"The ring's radius is 2. The generator's is {radii.mean():.2f} ± {radii.std():.2f}.")
