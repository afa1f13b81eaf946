"""Tables 2 to 4 of A. Jolicoeur-Martineau, "The relativistic discriminator", 2018 (arXiv:1807.00734)."""

from typing import NamedTuple


class Cell(NamedTuple):
    name: str
    flags: list[str]
    fid: str
    samples: int = 50_000
    data: int = 0  # Which of Table 4's three sets.


_CIFAR_COLUMNS = ["", "-wgangp", "-lr", "-beta", "-nonorm", "-tanh"]
_CIFAR = {
    "sgan": [40.64, 41.32, 154.20, 35.29, 35.54, 59.17],
    "rsgan": [36.61, 55.29, 50.95, 45.12, 37.11, 77.21],
    "rasgan": [31.98, 37.92, 55.55, 43.46, 41.96, 54.42],
    "lsgan": [29.53, 187.01, 52.27, 225.94, 38.54, 147.87],
    "ralsgan": [30.92, 219.39, 33.33, 48.92, 34.66, 53.07],
    "hinge": [49.53, 80.85, 43.28, 33.47, 34.21, 58.51],
    "rahinge": [39.12, 37.72, 51.05, 42.78, 43.75, 50.69],
    "wgan-gp": [83.89, 27.81, 61.97, 104.95, 85.27, 59.94],
    "rsgan-gp": [25.60, 28.13],
    "rasgan-gp": [331.86],
}
# Min / max / mean / SD over 20,000 to 100,000 steps.
_CATS = {
    64: {
        "sgan": "16.56 / 310.56 / 52.54 / 96.81",
        "rsgan": "19.03 / 42.05 / 32.16 / 7.01",
        "rasgan": "15.38 / 33.11 / 20.53 / 5.68",
        "lsgan": "20.27 / 224.97 / 73.62 / 61.02",
        "ralsgan": "11.97 / 19.29 / 15.61 / 2.55",
        "hinge": "17.60 / 50.94 / 32.23 / 14.44",
        "rahinge": "14.62 / 27.31 / 20.29 / 3.96",
        "rsgan-gp": "16.41 / 22.34 / 18.20 / 1.82",
        "rasgan-gp": "17.32 / 22.00 / 19.58 / 1.81",
    },
    128: {
        "sgan": "stuck",
        "rasgan": "21.05 / 39.65 / 28.53 / 6.52",
        "lsgan": "19.03 / 51.36 / 30.28 / 10.16",
        "ralsgan": "15.85 / 40.26 / 22.36 / 7.53",
    },
    256: {
        "sgan": "stuck",
        "rasgan": "32.11 / 102.76 / 56.64 / 21.03",
        "lsgan": "stuck",
        "ralsgan": "35.21 / 299.52 / 70.44 / 86.01",
        "sgan+spectral": "54.08 / 90.43 / 64.92 / 12.00",
        "wgan-gp": "155.46 / 437.48 / 341.91 / 101.11",
    },
}


def _cell(setup: str, row: str, fid: str, samples: int = 50_000, data: int = 0) -> Cell:
    loss, _, norm = row.partition("+")
    flags = [f"--preset=paper-{setup}", f"--loss={loss}", *([f"--critic-norm={norm}"] if norm else [])]
    return Cell(f"{setup}/{row}", flags, fid, samples, data)


def _cifar(columns: range) -> list[Cell]:
    return [
        _cell(f"cifar10{_CIFAR_COLUMNS[column]}", loss, f"{fids[column]:.2f}")
        for column in columns
        for loss, fids in _CIFAR.items()
        if column < len(fids)
    ]


TABLES = {
    2: _cifar(range(2)),
    3: _cifar(range(2, 6)),
    4: [
        _cell(f"cat{side}", row, fid, 2000 if side == 256 else 10_000, data)
        for data, (side, rows) in enumerate(_CATS.items())
        for row, fid in rows.items()
    ],
}
