#!/usr/bin/env bash
# Usage: scripts/test.sh [SERIES] [fast|full] [PYTEST_ARGUMENT...]
# With no series of the host named it tests 0.23 and 0.35. `fast` leaves out the engines and the
# slowest tests; `full` adds further engine variants, and 0.26 and 0.30.
set -euo pipefail
cd "$(dirname "$0")/.."

hosts=(0.23 0.35) named=
case "${1:-}" in 0.[0-9]*) named=$1 && shift ;; esac
wanted="not npu and not extended"
case "${1:-}" in
fast) hosts=(0.23) wanted="not engine and not slow and not extended" && shift ;;
full) hosts=(0.23 0.26 0.30 0.35) wanted="not npu" && shift ;;
esac
[[ -z $named ]] || hosts=("$named")

for host in "${hosts[@]}"; do
    scripts/setup.sh "$host"
    venv=.venv
    [[ $host == 0.23 ]] || venv=.venv-$host
    if [[ $host != "${hosts[0]}" ]]; then
        wanted+=" and engine" # What does not depend on the host runs once.
    elif ! compgen -G "$venv/reference/torch_npu-*.whl" >/dev/null; then
        # One test reads the list of the NPU's operators from this wheel.
        "$venv/bin/pip" download --quiet --disable-pip-version-check --no-deps \
            --dest "$venv/reference" torch_npu==2.10.0.post4
    fi
    if [[ $host == "${hosts[0]}" ]] && command -v apt-get >/dev/null; then
        scripts/fetch_prometheus.sh "$venv/prometheus"
    fi
    OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 "$venv/bin/ascend-spec" emulate \
        pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$wanted" "$@"
done
