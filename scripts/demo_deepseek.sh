#!/usr/bin/env bash
# The acceptance report for a tiny DeepSeek-V3 with MTP, under tensor and expert parallelism and
# full graphs. It trains the model first. Further arguments go to `ascend-spec acceptance`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export OMP_NUM_THREADS=1
folder=$(.venv/bin/ascend-spec emulate python -m tests.checkpoints deepseek | tail -n 1)
exec .venv/bin/ascend-spec acceptance --model "$folder/deepseek" --max-tokens 24 \
    --prompts tests/checkpoints/prompts.txt \
    --speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 3}' \
    --tensor-parallel-size 2 --enable-expert-parallel \
    --additional-config '{"enable_flashcomm1": true}' \
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [16]}' \
    --max-num-seqs 4 --max-model-len 256 --kv-cache-memory-bytes 67108864 "$@"
