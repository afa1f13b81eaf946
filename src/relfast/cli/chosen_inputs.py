"""The pictures that the flags of `relfast sample` choose: a seed's first ones, several seeds, or a file's."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from relfast.cli import noise_file
from relfast.models.sampler import Inputs, Sampler
from relfast.system.errors import UserError

MOST_PICTURES = 1_000_000


class Chosen:
    """`names` has a caption for each seed or row. It is empty for one seed's first pictures."""

    def __init__(self, sampler: Sampler, args: argparse.Namespace) -> None:
        self._sampler, self._args = sampler, args
        self._given = self._from_file(args.noise) if args.noise else None
        self.names = [f"seed {seed}" for seed in args.seeds or ()]
        if self._given:
            self.names = [f"row {row}" for row in range(len(self._given[0]))]

    def _from_file(self, path: Path) -> Inputs:
        sampler, name = self._sampler, self._args.label
        noise, labels = noise_file.load(path, sampler, MOST_PICTURES)
        if name is not None:
            labels = torch.full([len(noise)], sampler.label(name), device=noise.device)
        if labels is None and sampler.classes:
            raise UserError(f"{path} has no column of labels, and this generator has classes. Add --class")
        return noise, labels

    def count(self, usual: int, most: int, out: Path) -> int:
        args = self._args
        count = len(self.names) or (min(usual, most) if args.count is None else args.count)
        if not 1 <= count <= most:
            what = "the number of --seeds" if args.seeds else "--count"
            if args.noise:
                what = f"the number of rows in {args.noise}"
            size = self._sampler.architecture.size
            raise UserError(f"{what} must be from 1 to {most:,} for {out.name} at {size}, not {count}")
        return count

    def file_stems(self, count: int) -> list[str]:
        args = self._args
        if args.seeds:
            return [f"seed{seed}" for seed in args.seeds]
        return [f"{'row' if args.noise else f'seed{args.seed}-'}{number:06}" for number in range(count)]

    def inputs(self, count: int, truncated: bool = True) -> Iterator[Inputs]:
        sampler, args = self._sampler, self._args
        truncation = args.truncation if truncated else 1
        if self._given:
            noise, labels = self._given
            for start in range(0, count, sampler.batch):
                part = slice(start, start + sampler.batch)
                its_labels = None if labels is None else labels[part]
                yield sampler.truncate(noise[part], truncation, its_labels), its_labels
            return
        for seed, each in [(seed, 1) for seed in args.seeds] if args.seeds else [(args.seed, count)]:
            yield from sampler.inputs(each, seed, args.label, truncation)
