#!/usr/bin/env bash
# Usage: scripts/with_compiler.sh COMMAND...
# Runs a command with the NPU's compiler in the place of stock Triton. It needs no NPU and no CANN.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# triton-ascend shares its import name with stock Triton, so it lives outside the environment.
compiler=$PWD/.venv/ascend-compiler
.venv/bin/uv pip install --quiet --python .venv/bin/python --no-deps --target "$compiler" \
    triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
TRITON_INTERPRET=0 PYTHONPATH=$compiler:$PWD exec "$@"
