#!/usr/bin/env bash
# Usage: scripts/test.sh [0.23|0.35] [fast] [PYTEST_ARGUMENT...]
# With no host named it tests both. `fast` leaves out the engines and the slowest tests.
set -euo pipefail
cd "$(dirname "$0")/.."

hosts=(0.23 0.35)
case "${1:-}" in 0.23 | 0.35) hosts=("$1") && shift ;; esac
subset=()
if [[ ${1:-} == fast ]]; then
    hosts=("${hosts[0]}") subset=(-m "not engine and not slow") && shift
fi

for host in "${hosts[@]}"; do
    scripts/setup.sh "$host"
    venv=.venv
    [[ $host == 0.23 ]] || venv=.venv-$host
    # What does not depend on the host runs once.
    [[ $host == "${hosts[0]}" ]] || subset=(-m engine)
    # One test reads the list of the NPU's operators from this wheel.
    compgen -G "$venv/reference/torch_npu-*.whl" >/dev/null ||
        "$venv/bin/pip" download --quiet --disable-pip-version-check --no-deps \
            --dest "$venv/reference" torch_npu==2.10.0.post4
    OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 "$venv/bin/ascend-spec" emulate \
        pytest --numprocesses 2 --dist loadfile "${subset[@]}" "$@"
done
