"""How much memory a run will take, and the refusal of one that cannot fit.

The factors are fitted to the peaks of whole runs on a CPU, which docs/tuning.md lists.
"""

from relfast.recipes.costs import Costs
from relfast.system import hardware
from relfast.system.errors import UserError

_LIBRARIES = 0.9e9  # Bytes, before any network is made.
_BYTES_A_PARAMETER = 20  # Master and working weights, the gradient, the average or the moments, and a save.
# How many copies of a sample's activations, and of its pixels, an update holds at once.
_OF_CRITIC, _OF_CRITIC_WITHOUT_PENALTY, _OF_GENERATOR, _OF_PIXELS = 8, 3, 3, 10
_GPU_SHARE = 0.7  # No GPU has been measured, so there only a clear excess is refused.


def needs(costs: Costs, images: int, ranks: int) -> dict[str, float]:
    """The bytes at the run's peak, by what they are for and how to lower them."""
    config, generator, critic = costs
    pixels = config.size.width * config.size.height * config.channels
    samples = min(config.batch_size // ranks, config.micro_batch or config.batch_size)
    values = (_OF_CRITIC if config.penalty else _OF_CRITIC_WITHOUT_PENALTY) * critic.activations
    values += config.pack * (_OF_GENERATOR * generator.activations + _OF_PIXELS * pixels)
    return {
        "Python and its libraries": _LIBRARIES,
        "the images: use --loader cache": images * pixels if config.loader == "resident" else 0,
        "the networks: lower --generator-width or --critic-width": (
            _BYTES_A_PARAMETER * (generator.parameters + critic.parameters)
        ),
        "a batch: lower --batch-size, or split it with --micro-batch": (
            samples * values * (4 if config.precision == "fp32" else 2)
        ),
    }


def check(costs: Costs, images: int, ranks: int) -> None:
    parts, memory = needs(costs, images, ranks), hardware.memory(costs.device)
    total = sum(parts.values())
    if total * (_GPU_SHARE if costs.device.type == "cuda" else 1) > memory:
        raise UserError(
            f"this run needs about {total / 1e9:,.1f} GB and {costs.device} has {memory / 1e9:,.1f} GB. "
            f"The largest part is for {max(parts, key=parts.__getitem__)}"
        )
