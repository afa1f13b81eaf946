"""Drives CMakeLists.txt, which owns the sources and the flags."""

import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = importlib.util.find_spec("torch")
        if torch is None or torch.origin is None:
            raise SystemExit("error: install torch first, or leave out --no-build-isolation")
        libraries = Path(ROOT / "src" if self.inplace else self.build_lib).resolve() / "relfast" / "lib"
        # Both folders start empty, so that nothing is left from a build with another compiler or torch.
        shutil.rmtree(libraries, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            options = [f"-DTORCH_ROOT={Path(torch.origin).parent}", f"-DCMAKE_INSTALL_PREFIX={libraries}"]
            if os.name != "nt" and shutil.which("ninja"):
                options.append("-GNinja")
            self.spawn(["cmake", "-S", str(ROOT), "-B", scratch, "-DCMAKE_BUILD_TYPE=Release", *options])
            self.spawn(["cmake", "--build", scratch, "--config", "Release", "--parallel"])
            self.spawn(["cmake", "--install", scratch, "--config", "Release"])


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The libraries never call Python, so one wheel serves every version of it.
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("relfast.lib", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": PlatformWheel},
)
