"""Drives CMakeLists.txt, which owns the sources and the flags."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
# The likeliest cause comes first: a compiler's own complaint, and then CMake's.
_COMPLAINTS = [
    r"(fatal *:.*)",
    r"\b(error *(?:#\w+)?:.*(?:\n  [a-z].*)*)",  # CMake wraps the lines that it quotes.
    r"CMake Error.*\s*((?:.+\n)+?)(?:\n|Call Stack)",
]


def _cause(output: str) -> str:
    found = (re.search(pattern, output) for pattern in _COMPLAINTS)
    return next((" ".join(match[1].split()) for match in found if match), "`pip install -v` shows why")


def _build(device: str, torch: Path, libraries: Path) -> dict[str, str]:
    """Builds one library, and returns facts for relfast.info. One that cannot be built is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        options = [f"-DDEVICE={device}", f"-DTORCH_ROOT={torch}", f"-DCMAKE_INSTALL_PREFIX={libraries}"]
        if os.name != "nt" and shutil.which("ninja"):
            options.append("-GNinja")
        facts = {f"{device} library": "built"}
        for arguments in (
            ["-S", str(ROOT), "-B", scratch, "-DCMAKE_BUILD_TYPE=Release", *options],
            ["--build", scratch, "--config", "Release"],
            ["--install", scratch, "--config", "Release"],
        ):
            result = subprocess.run(
                ["cmake", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
            )
            print(result.stdout, flush=True)
            if result.returncode:
                if os.environ.get("RELFAST_REQUIRE_KERNELS"):
                    raise SystemExit(f"error: the {device} library cannot be built: {_cause(result.stdout)}")
                facts[f"{device} library"] = _cause(result.stdout)
                break
        tools = Path(scratch, "tools.json")
        return (json.loads(tools.read_bytes()) if tools.exists() else {}) | facts


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = importlib.util.find_spec("torch")
        if torch is None or torch.origin is None:
            raise SystemExit("error: install torch first, or leave out --no-build-isolation")
        libraries = Path(ROOT / "src" if self.inplace else self.build_lib).resolve() / "relfast" / "lib"
        # It starts empty, so that nothing is left from a build with another compiler or torch.
        shutil.rmtree(libraries, ignore_errors=True)
        libraries.mkdir(parents=True)
        facts: dict[str, str] = {}
        for device in ("cpu", "cuda"):
            facts |= _build(device, Path(torch.origin).parent, libraries)
        (libraries / "build.json").write_text(json.dumps(facts, indent=2))


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The libraries never call Python, so one wheel serves every version of it.
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("relfast.lib", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": PlatformWheel},
)
