"""The tables that end a benchmark run, in Markdown."""

import functools
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from relfast.engine.half import DTYPES
from relfast.system import hardware


class Result(NamedTuple):
    table: str
    case: str
    seconds: dict[str, float]  # By contestant, ours first.
    flops: int | None = None
    precision: str = "fp32"
    peak_bytes: dict[str, int] | None = None
    summary: tuple[str, str] | None = None  # Its row and column in the table that docs/speed.md shows.

    @property
    def peak_ratio(self) -> float:
        assert self.peak_bytes
        ours, *others = self.peak_bytes.values()
        return ours / min(others)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def _as_convolution(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # On a CPU, torch's BLAS can be much slower than the oneDNN that its convolutions use.
    return torch.conv2d(a.view(1, 1, *a.shape).permute(0, 3, 1, 2), b[:, :, None, None])


@functools.cache
def matrix_rate(device: torch.device, precision: str) -> float:
    """FLOP/s of a large matrix product: the best of several."""
    side = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, side, side, device=device).to(DTYPES[precision])
    product = torch.matmul if device.type == "cuda" else _as_convolution
    rates = []
    for _ in range(6):
        start = time.perf_counter()
        product(a, b).sum().item()
        rates.append(2 * side**3 / (time.perf_counter() - start))
    return max(rates)


def _cells(result: Result, device: torch.device) -> dict[str, str]:
    (_, ours), *others = result.seconds.items()
    cells = {
        "case": result.case,
        "relfast": f"{ours * 1e3:,.1f} ms" if ours > 1e-3 else f"{ours * 1e6:.0f} µs",
    }
    cells |= {f"× {name}": f"{seconds / ours:.2f}" for name, seconds in others}
    if result.flops:
        rate = result.flops / ours
        cells["GFLOP/s (of matrix rate)"] = (
            f"{rate / 1e9:,.0f} ({rate / matrix_rate(device, result.precision):.0%})"
        )
    if result.peak_bytes:
        cells["peak MB: " + ", ".join(result.peak_bytes)] = ", ".join(
            f"{n / 1e6:.0f}" for n in result.peak_bytes.values()
        )
        cells["peak ratio"] = f"{result.peak_ratio:.2f}"
    return cells


def line(result: Result, device: torch.device) -> str:
    cells = _cells(result, device)
    ratios = (f"{value}{name}" for name, value in cells.items() if name.startswith("×"))
    return f"{result.table}: {result.case}: {cells['relfast']}, {'; '.join(ratios)}"


def _summary(results: Sequence[Result]) -> str:
    """Each cell is the ratio to the first rival."""
    rows: dict[str, dict[str, Result]] = {}
    for result in results:
        if result.summary:
            rows.setdefault(result.summary[0], {})[result.summary[1]] = result
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = []
    for name, row in rows.items():
        times = {column: list(result.seconds.values()) for column, result in row.items()}
        ratios = [f"{times[c][1] / times[c][0]:.2f}" if c in times else "" for c in columns]
        lines.append([name, *ratios, f"{max(result.peak_ratio for result in row.values()):.2f}"])
    return markdown(["Critic", *columns, "Highest peak ratio"], lines)


def tables(results: Sequence[Result], device: torch.device) -> str:
    parts = [f"{hardware.describe(device)}, torch {torch.__version__}. × is their time over relfast's."]
    if any(result.peak_bytes for result in results):
        parts[0] += " The peak ratio is relfast's memory over the least of theirs."
    for precision in sorted({result.precision for result in results if result.flops}):
        parts.append(f"Matrix products in {precision}: {matrix_rate(device, precision) / 1e9:,.0f} GFLOP/s.")
    for table in dict.fromkeys(result.table for result in results):
        rows = [_cells(result, device) for result in results if result.table == table]
        header = list(dict.fromkeys(name for row in rows for name in row))
        parts += [f"{table}:", markdown(header, ([row.get(name, "") for name in header] for row in rows))]
    if any(result.summary for result in results):
        parts += ["The critic's whole update, × autograd:", _summary(results)]
    return "\n\n".join(parts)
