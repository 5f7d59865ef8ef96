#!/usr/bin/env bash
# Usage: scripts/setup.sh [SERIES]
# Makes a CPU environment with the real host and this package: .venv for 0.23, else .venv-SERIES.
# It does nothing if the environment is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

series=${1:-0.23}
venv=.venv-$series
pins=(transformers==5.14.1)
case $series in
0.23)
    venv=.venv vllm=0.23.0 ascend=0.23.0
    # Later hub clients list a model's files in a way that some mirrors do not serve.
    pins=(transformers==5.5.4 'fastapi<0.124' huggingface_hub==1.5.0)
    ;;
0.24) vllm=0.24.0 ascend=0.24.0rc1 pins=(transformers==5.13.0) ;;
0.25) vllm=0.25.1 ascend=0.25.1rc1 ;;
0.26) vllm=0.26.0 ascend=0.26.0rc1 ;;
0.27) vllm=0.27.1 ascend=0.27.1rc1 ;;
0.28) vllm=0.28.0 ascend=0.28.0rc1 ;;
0.29) vllm=0.29.0 ascend=0.29.0rc1 ;;
0.30) vllm=0.30.0 ascend=0.30.0rc2 ;;
0.35)
    # The oldest hub client that vLLM 0.35 allows. transformers 5.19 does not import with 1.5.
    vllm=0.35.0 ascend=0.35.0rc1 pins=(transformers==5.19.0 huggingface_hub==2.0.0)
    ;;
*)
    echo "usage: scripts/setup.sh [SERIES], where SERIES is 0.23 to 0.30, or 0.35" >&2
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
install --no-deps "vllm==$vllm" torchvision==0.28.0
install 'setuptools>=77' setuptools-scm wheel
# Some releases come as source alone. Told a chip and to compile nothing, they build as pure Python.
SOC_VERSION=ascend910b1 COMPILE_CUSTOM_KERNELS=0 \
    install --no-deps --no-build-isolation "vllm-ascend==$ascend"
"$venv/bin/python" scripts/host_requirements.py >"$venv/host-requirements.txt"
install -r "$venv/host-requirements.txt" "${pins[@]}" pandas decorator msgpack -e '.[dev]'
# torchvision's operators are built for a CUDA torch. Beside a CPU one they do not load, and the
# module that describes them to the compiler then fails, and transformers with it. Nothing here runs
# them, so that module is emptied. It is removed first, as uv links it to its cache.
if ! "$venv/bin/python" -c 'import torchvision' 2>/dev/null; then
    registrations=$(echo "$venv"/lib/python*/site-packages/torchvision/_meta_registrations.py)
    rm "$registrations" && touch "$registrations"
fi
echo "$recipe" >"$venv/.recipe"
