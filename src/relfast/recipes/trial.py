"""Tries a caller's networks on one batch, to learn how they can be run and to refuse wrong shapes early."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from relfast.engine import half, micro_batches
from relfast.engine.network import Network
from relfast.losses.twice import map_tensors
from relfast.recipes import costs
from relfast.recipes.config import Config
from relfast.recipes.costs import Cost, Costs
from relfast.recipes.own import Own
from relfast.system import modules, seeding
from relfast.system.errors import UserError

# Whether the weights, and the inputs, are channels-last: fastest first. `view` refuses such tensors.
_LAYOUTS = ((True, True), (False, True), (False, False))


class Tried(NamedTuple):
    network: Network
    cost: Cost
    output: Any


def _shapes(values: Any) -> str:
    return str(map_tensors(lambda x: list(x.shape), values))  # type: ignore[arg-type, return-value]


def _python_state(module: nn.Module) -> dict[str, object]:
    """What a traced step would take for constants: plain numbers, and which tensor each name stands for."""
    return {
        f"{prefix}.{name}".lstrip("."): id(value) if isinstance(value, Tensor) else value
        for prefix, layer in module.named_modules()
        for name, value in (*vars(layer).items(), *layer.named_buffers(recurse=False))
        if isinstance(value, int | float) or name in dict(layer.named_buffers(recurse=False))
    }


def _untraceable(role: str, module: nn.Module, call: Callable[[], object]) -> str | None:
    kept = list(module.buffers())  # So that no new tensor is given an old one's id.
    before, streams = _python_state(module), seeding.positions()
    call()
    after, moved = _python_state(module), seeding.positions()
    del kept
    for stream in ("Python", "NumPy"):
        if streams[stream] != moved[stream]:
            return f"the {role} draws from {stream}'s random numbers, and not torch's"
    changed = next((name for name, value in after.items() if before.get(name, value) != value), None)
    return changed and f"the {role} assigns to {changed} in each call, rather than changing a buffer in place"


def _tried(
    role: str, module: nn.Module, x: Any, labels: Tensor | None, dtype: torch.dtype, device: torch.device
) -> Tried:
    """A copy is tried, so the module stays as it is."""
    network, failure = Network.of(module), None
    for weights, inputs in _LAYOUTS:
        network = dataclasses.replace(network, channels_last_weights=weights, channels_last_inputs=inputs)
        copy = dataclasses.replace(network, module=modules.frozen_copy(module).float())
        copy.place(device)
        if role == "features":
            copy.module.eval()
        elif not module.training:
            copy.module.train()

        def call(copy: Network = copy) -> Any:
            return half.adapted(copy, dtype, device)(dtype, map_tensors(Tensor.clone, x), labels)

        try:
            output, cost = costs.measured(copy.module, call, len(x if isinstance(x, Tensor) else x[0]))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # It is the caller's code, and may raise anything.
            failure = error
            continue
        cost = cost._replace(muon_flops=costs.muon_flops(network))
        untraceable = _untraceable(role, copy.module, call)
        return Tried(dataclasses.replace(network, untraceable=untraceable), cost, output)
    given = f"{'noise' if role == 'generator' else 'a batch'} of shape {_shapes(x)}"
    given += "" if labels is None else f" and labels up to {labels.max()}"
    advice = "Check noise= and conditional=" if role == "generator" else "Check size= and conditional="
    raise UserError(
        f"the {role} fails on {given}: {type(failure).__name__}: {str(failure).rstrip('.')}. {advice}"
    ) from failure


def _generator(module: nn.Module, noise: Tensor, labels: Tensor | None, dtype: torch.dtype) -> Tried:
    tried = _tried("generator", module, noise, labels, dtype, noise.device)
    if not isinstance(images := tried.output, Tensor) or images.ndim != 4 or len(images) != len(noise):
        given = _shapes(images) if isinstance(images, Tensor | list | tuple) else type(images).__name__
        raise UserError(
            f"the generator must turn noise of shape {list(noise.shape)} into images of shape "
            f"[{len(noise)}, channels, height, width], and gives {given}"
        )
    return tried


@torch.no_grad()
def drawn_shape(generator: nn.Module, noise: int, conditional: bool, device: torch.device) -> torch.Size:
    """C×H×W."""
    labels = torch.zeros(4, dtype=torch.int64, device=device) if conditional else None
    with seeding.preserved(device):
        return _generator(
            generator, torch.randn(4, noise, device=device), labels, torch.float32
        ).output.shape[1:]


def check_drawn(drawn: torch.Size, wanted: tuple[int, ...]) -> None:
    if tuple(drawn) != wanted:
        raise UserError(
            f"the generator draws images of shape {list(drawn)}, and the data's are {list(wanted)}. "
            "Change the generator, or bring the data to its shape with size= and channels="
        )


def _checked_features(output: Any, samples: int) -> Tensor | list[Tensor]:
    maps = list(output) if isinstance(output, list | tuple) else [output]
    if not maps or not all(
        isinstance(each, Tensor) and each.ndim > 1 and len(each) == samples for each in maps
    ):
        raise UserError(f"the features must be one or more tensors of shape [{samples}, channels, ...]")
    return output if isinstance(output, Tensor) else maps


def _check_logits(output: Any, samples: int) -> None:
    if isinstance(output, list | tuple) and output:
        for head in output:
            _check_logits(head, samples)
    elif not isinstance(output, Tensor) or not output.is_floating_point():
        raise UserError(f"the critic must return logits, or a list of them, not {output!r:.60}")
    elif output.shape[:1] != (samples,) or not output.numel():
        raise UserError(
            f"the critic gives logits of shape {list(output.shape)}, and must give [{samples}, ...] "
            f"for a batch of {samples}"
        )


class Networks(NamedTuple):
    """None for each that is relfast's."""

    generator: Network | None
    critic: Network | None
    features: Network | None
    costs: Costs


@torch.no_grad()
def networks(config: Config, own: Own, ranks: int) -> Networks:
    if own.generator is None and own.critic is None:
        return Networks(None, None, None, Costs.of(config))
    device, dtype = torch.device(config.device), half.DTYPES[config.precision]
    samples = (
        config.batch_size // ranks // micro_batches.count(config.batch_size // ranks, config.micro_batch)
    )
    shape = (config.channels, config.size.height, config.size.width)
    labels = None
    if config.conditional == "on":
        labels = torch.full((samples,), max(0, config.classes - 1), device=device)

    generator = critic = features = None
    with seeding.preserved(device):
        if own.generator is not None:
            noise = torch.randn(samples * config.pack, config.noise, device=device)
            generator = _generator(own.generator, noise, labels, dtype)
            check_drawn(generator.output.shape[1:], shape)
        if own.critic is not None:
            x: Any = torch.rand(samples, *shape[1:], config.pack * shape[0], device=device).permute(
                0, 3, 1, 2
            )
            if own.features is not None:
                features = _tried("features", own.features, x, None, dtype, device)
                x = _checked_features(features.output, samples)
            critic = _tried("critic", own.critic, x, labels, dtype, device)
            _check_logits(critic.output, samples)

    of_critic = critic.cost if critic else costs.of_built_in(config, "critic")
    if features:
        of_critic = costs.with_frozen_stage(of_critic, features.cost)
    of_generator = generator.cost if generator else costs.of_built_in(config, "generator")
    found = [each.network if each else None for each in (generator, critic, features)]
    return Networks(found[0], found[1], found[2], Costs(config, of_generator, of_critic))
