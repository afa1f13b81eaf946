"""A `.npy` file with a row of noise for each picture. A last column may hold the picture's label."""

import tokenize
from pathlib import Path

import numpy as np
import torch

from relfast.models.sampler import Inputs, Sampler
from relfast.system.atomic import replacing
from relfast.system.errors import UserError

_LARGEST = 1000  # Standard normals stay under 7. Far larger ones would overflow in the generator.


def save(path: Path, inputs: Inputs, signature: str) -> None:
    noise, labels = inputs
    rows = noise if labels is None else torch.column_stack([noise, labels])
    with replacing(path) as file:
        np.save(file, rows.cpu().numpy())
        np.save(file, np.bytes_(signature))  # The format has no metadata, and readers stop before this.


def load(path: Path, sampler: Sampler, most: int) -> Inputs:
    """On the generator's device. The labels are None if the file has none."""
    try:
        rows = np.atleast_2d(np.lib.format.open_memmap(path, "r"))
    except (ValueError, tokenize.TokenError):
        raise UserError(f"{path} is not a .npy file of numbers. `relfast project` writes one") from None
    length, classes = sampler.architecture.noise, len(sampler.classes)
    has_labels = bool(classes) and rows.shape[-1] == length + 1
    if rows.ndim != 2 or rows.dtype.kind not in "fiu" or rows.shape[1] != length + has_labels:
        raise UserError(
            f"{path} holds {rows.dtype} of the shape {list(rows.shape)}, and this generator takes rows of "
            f"{length} numbers. Noise suits only the run that it was found for"
        )
    if not 1 <= len(rows) <= most:
        raise UserError(f"{path} has {len(rows):,} rows, and must have from 1 to {most:,}")
    noise, labels = rows[:, :length], rows[:, -1]
    if not (np.abs(noise) <= _LARGEST).all():
        raise UserError(f"{path} holds NaN, or a number beyond ±{_LARGEST}. Noise is standard normal")
    if has_labels and not np.isin(labels, range(classes)).all():
        raise UserError(f"the last column of {path} must hold labels, from 0 to {classes - 1}")
    return (
        torch.tensor(noise.astype(np.float32), device=sampler.device),
        torch.tensor(labels.astype(np.int64), device=sampler.device) if has_labels else None,
    )
