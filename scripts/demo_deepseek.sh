#!/usr/bin/env bash
# Serves a tiny DeepSeek-V3 with MTP, under tensor and expert parallelism and full graphs, and prints
# that server's acceptance report. It trains the model first. Arguments go to `ascend-spec acceptance`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export OMP_NUM_THREADS=1
folder=$(.venv/bin/ascend-spec emulate python -m tests.checkpoints deepseek | tail -n 1)
port=$(.venv/bin/python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
log=.cache/demo_deepseek.log
: >"$log"
SECONDS=0

echo "Starting vllm serve on port $port. Its log is $log." >&2
.venv/bin/ascend-spec emulate vllm serve "$folder/deepseek" --port "$port" \
    --speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 3}' \
    --tensor-parallel-size 2 --enable-expert-parallel \
    --additional-config '{"enable_flashcomm1": true}' \
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [16]}' \
    --max-num-seqs 4 --max-model-len 256 --kv-cache-memory-bytes 67108864 >"$log" 2>&1 &
server=$!
trap 'kill $server 2>/dev/null && wait $server || true' EXIT

until grep -q 'Application startup complete' "$log"; do
    if ! kill -0 $server 2>/dev/null || ((SECONDS > 900)); then
        tail -n 40 "$log" >&2
        echo "The server did not start." >&2
        exit 1
    fi
    sleep 1
done
grep -A 5 'ascend_spec .* is on\.' "$log" | sed 's/.*\] //' >&2
.venv/bin/ascend-spec acceptance --url "http://127.0.0.1:$port" --max-tokens 24 \
    --prompts tests/checkpoints/prompts.txt "$@"
