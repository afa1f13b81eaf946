"""Print versions, the build and the devices, for a bug report."""

import json
import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

import torch

from relfast import command, hardware
from relfast.data import loaders
from relfast.ops import extension


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def main(argv: Sequence[str] | None = None) -> None:
    command.Parser("relfast.info", __doc__).parse_args(argv)
    facts = {
        name: _version(name)
        for name in ("relfast", "torch", "torchvision", "numpy", "pillow", "timm", "torch-fidelity")
    }
    facts["DALI"] = "installed" if loaders.has_dali() else "not installed"
    facts |= {"Python": platform.python_version(), "system": platform.platform()}
    facts["torch's CUDA"] = torch.version.cuda or "none"
    build = extension.LIBRARIES / "build.json"
    if build.exists():
        facts |= {name: value or "none" for name, value in json.loads(build.read_bytes()).items()}
    for device in map(torch.device, hardware.devices()):
        precision = hardware.auto_precision(device)
        facts[str(device)] = (
            f"{hardware.describe(device)}, {hardware.memory(device) / 1e9:.0f} GB, {precision}"
        )
        facts[f"fused ops on {device.type}"] = extension.problem(device.type) or "working"
    facts.setdefault("fused ops on cuda", "not tried, as there is no GPU")
    for name, value in facts.items():
        print(f"{name + ':':20} {value}")


if __name__ == "__main__":
    command.run(main)
