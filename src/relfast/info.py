"""Print versions, the build and the devices, for a bug report. --check also tries a device."""

import contextlib
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version

import torch

from relfast.cli import checkup, command
from relfast.data import loaders
from relfast.ops import extension
from relfast.system import cards, hardware
from relfast.system.errors import UserError


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _facts() -> dict[str, str]:
    facts = {
        name: _version(name)
        for name in ("relfast", "torch", "torchvision", "numpy", "pillow", "timm", "torch-fidelity")
    }
    facts |= {"pillow-heif (HEIC)": _version("pillow-heif"), "av (MP4)": _version("av")}
    facts["DALI"] = "installed" if loaders.has_dali() else "not installed"
    facts |= {"Python": platform.python_version(), "system": platform.platform()}
    facts["torch's CUDA"] = torch.version.cuda or "none"
    facts |= extension.build_facts()
    for device in map(torch.device, hardware.devices()):
        if device.type == "cuda" and (problem := cards.problem(device.index)):
            facts[str(device)] = problem
            continue
        precision = hardware.auto_precision(device)
        facts[str(device)] = (
            f"{hardware.describe(device)}, {hardware.memory(device) / 1e9:.0f} GB, {precision}"
        )
        facts[f"fused ops on {device.type}"] = extension.problem(device.type) or "working"
    if not cards.usable():
        facts["cuda"] = cards.problem() or "no GPU"
    facts.setdefault("fused ops on cuda", "not tried, as torch can use no GPU")
    return facts


def _show(rows: Mapping[str, str]) -> None:
    for name, value in rows.items():
        print(f"{name + ':':22} {value}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.Parser("relfast.info", __doc__)
    parser.add_argument(
        "--check", action="store_true", help="run the self-checks, and time a step beside stock PyTorch"
    )
    command.add_device(parser)
    args = parser.parse_args(argv)
    if args.check:
        # First, so that no other GPU is touched. A card's problem is among the facts.
        with contextlib.suppress(UserError):
            hardware.prepare(hardware.choose_device(args.device))
    _show(_facts())
    if not args.check:
        return 0
    print()
    rows, passed = checkup.run(hardware.choose_device(args.device))
    _show(rows)
    return 0 if passed else 1


if __name__ == "__main__":
    command.run(main)
