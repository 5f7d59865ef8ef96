#!/usr/bin/env bash
# Speculates with a real model pair through the plugin. Arguments go to `ascend-spec acceptance`.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/setup.sh"
exec "$root/.venv/bin/ascend-spec" acceptance \
    --model HuggingFaceTB/SmolLM2-360M-Instruct \
    --speculative-config '{"method": "draft_model", "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "num_speculative_tokens": 3}' \
    --temperature 1 --max-tokens 48 "$@"
