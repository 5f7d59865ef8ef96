#!/usr/bin/env bash
# Makes a CPU environment with the real host and this package: .venv for 0.23, .venv-0.35 for 0.35.
# It does nothing if the environment is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-0.23}" in
0.23)
    venv=.venv
    host=(vllm==0.23.0 vllm-ascend==0.23.0 torchvision==0.28.0)
    # Later hub clients list a model's files in a way that some mirrors do not serve.
    pins=(transformers==5.5.4 'fastapi<0.124' huggingface_hub==1.5.0)
    ;;
0.35)
    venv=.venv-0.35
    host=(vllm==0.35.0 vllm-ascend==0.35.0rc1 torchvision==0.28.0)
    pins=(transformers==5.19.0)
    ;;
*)
    echo "usage: scripts/setup.sh [0.23|0.35]" >&2
    exit 2
    ;;
esac

recipe=$(cat scripts/setup.sh scripts/host_requirements.py pyproject.toml | cksum)
[[ $(cat "$venv/.recipe" 2>/dev/null) == "$recipe" ]] && exit 0

echo "Setting up $venv" >&2
[[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$@"; }

# pip, unlike uv, honours a machine's own configuration for where torch comes from.
"$venv/bin/pip" install --quiet --disable-pip-version-check uv torch==2.13.0
# The hosts' own requirements would bring in CUDA and CANN packages.
install --no-deps "${host[@]}"
"$venv/bin/python" scripts/host_requirements.py >"$venv/host-requirements.txt"
install -r "$venv/host-requirements.txt" "${pins[@]}" scipy pandas decorator msgpack -e '.[dev]'
echo "$recipe" >"$venv/.recipe"
