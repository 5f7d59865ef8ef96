#!/usr/bin/env bash
# Usage: scripts/test_kernels.sh [full] [PYTEST_ARGUMENT...]
# Compiles the kernels for the NPU, and runs the compiler's output on the CPU. `full` adds A5,
# every dtype, and logits of real models.
set -euo pipefail
cd "$(dirname "$0")/.."
wanted="not extended"
[[ ${1:-} == full ]] && wanted= && shift
OMP_NUM_THREADS=1 scripts/with_compiler.sh \
    .venv/bin/pytest --noconftest --numprocesses 2 -m "$wanted" tests/ops/compiled_ir/test_*.py "$@"
