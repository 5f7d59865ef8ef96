#!/usr/bin/env bash
# Usage: scripts/count_kernels.sh [--cases NAMES] [--batch SIZES] [--vocab SIZE] [--drafts K]
# Counts the work in the compiler's output for the plugin's kernels and those of host 0.35.
# The cases are those of `ascend-spec bench`, and `lookup` and `repetitive-lookup`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh 0.35
VLLM_LOGGING_LEVEL=ERROR scripts/with_compiler.sh \
    .venv-0.35/bin/ascend-spec emulate python -m tests.ops.compiled_ir.count "$@"
