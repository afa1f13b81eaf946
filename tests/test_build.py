"""A compiler that cannot build a library leaves it out, and the reason reaches the user."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from relfast.ops import extension

pytestmark = pytest.mark.skipif(os.name == "nt" or not shutil.which("cmake"), reason="needs sh and cmake")

CXX_SAYS = "error: unrecognized command line option -std=c++17"
NVCC_SAYS = "fatal : Unsupported gpu architecture compute_90"
COMPILERS = {
    "CXX": f"echo 'c++: {CXX_SAYS}' >&2; exit 1",
    # Like any nvcc before 11.8, it passes CMake's trials, and has never heard of Hopper.
    "CUDACXX": f"""case "$*" in *compute_90*) echo 'nvcc {NVCC_SAYS}' >&2; exit 1;; esac; exec nvcc "$@" """,
}


def build(folder, **environment):
    for variable, script in COMPILERS.items():
        compiler = folder / variable
        compiler.write_text(f"#!/bin/sh\n{script}\n")
        compiler.chmod(0o755)
        environment[variable] = str(compiler)
    return subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--build-lib", folder],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"RELFAST_REQUIRE_KERNELS": ""} | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_install_goes_on_and_records_what_the_compiler_said(tmp_path, monkeypatch):
    assert build(tmp_path).returncode == 0
    monkeypatch.setattr(extension, "LIBRARIES", tmp_path / "relfast" / "lib")
    assert CXX_SAYS in extension.problem.__wrapped__("cpu")
    assert NVCC_SAYS in extension.problem.__wrapped__("cuda")


def test_a_build_that_requires_the_kernels_fails(tmp_path):
    result = build(tmp_path, RELFAST_REQUIRE_KERNELS="1")
    assert result.returncode != 0
    assert CXX_SAYS in result.stderr
