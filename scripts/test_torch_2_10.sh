#!/usr/bin/env bash
# Runs the tests of sampling and ops on torch 2.10 and its Triton, with no host and no emulator.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
venv=.venv-torch-2.10
.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python $venv
.venv/bin/uv pip install --quiet --python $venv/bin/python torch==2.10.0 'numpy<2.4' -e '.[dev]'
TRITON_INTERPRET=1 exec $venv/bin/pytest tests/sampling tests/ops "$@"
