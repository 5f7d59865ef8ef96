#!/usr/bin/env bash
# Compiles every kernel variant for the Ascend 910B, with no NPU and no CANN.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# triton-ascend shares its import name with stock Triton, so it lives outside the environment.
compiler=.venv/ascend-compiler
.venv/bin/uv pip install --quiet --python .venv/bin/python --no-deps --target $compiler \
    triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
TRITON_INTERPRET=0 PYTHONPATH=$compiler exec .venv/bin/python scripts/compile_kernels.py "$@"
