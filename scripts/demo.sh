#!/usr/bin/env bash
# Has a real model pair edit files with three passes of the drafter a step: first on the stock host,
# then with the plugin, which looks up four more drafts. Arguments go to `ascend-spec acceptance`.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/setup.sh"
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

measure() {
    "$root/.venv/bin/ascend-spec" acceptance \
        --model HuggingFaceTB/SmolLM2-360M-Instruct \
        --speculative-config "{\"method\": \"draft_model\", \"num_speculative_tokens\": $1,
            \"model\": \"HuggingFaceTB/SmolLM2-135M-Instruct\"}" \
        --prompts "$root/tests/long_runs/prompts/edits.jsonl" --num-prompts 5 --max-tokens 64 "${@:2}"
}

ASCEND_SPEC=0 measure 3 "$@" --json > "$folder/stock.json"
measure 7 --additional-config '{"ascend_spec": {"lookup_drafts": 4}}' \
    --compare "$folder/stock.json" "$@"
