# Builds a wheel that holds the kernels, for each CUDA, and trains from it with no compiler.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: CUDA ${{ matrix.cuda }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { cuda: 12, toolkit: 12.6.3 }
          - { cuda: 13, toolkit: 13.0.1 }
    # A wheel needs a glibc as new as the one that it was built with.
    container: nvidia/cuda:${{ matrix.toolkit }}-devel-ubuntu22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Install the build's tools
        # The build needs only torch's headers and its CPU library.
        run: |
          pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
          pip install 'setuptools>=77' 'cmake>=3.24' ninja
      - name: Build
        run: RELFAST_REQUIRE_KERNELS=1 pip wheel --no-build-isolation --no-deps --wheel-dir dist .
      - name: Train from the wheel, outside the checkout and with nothing on the PATH
        run: |
          pip install dist/*.whl
          python=$(command -v python)
          cd "$(mktemp -d)"
          PATH='' "$python" -m relfast.info --check
          PATH='' "$python" -m relfast.train --steps 100
      - uses: actions/upload-artifact@v4
        with:
          name: relfast-cuda${{ matrix.cuda }}
          path: dist/*.whl
