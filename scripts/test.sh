#!/usr/bin/env bash
# Usage: scripts/test.sh [SERIES] [fast|full] [PYTEST_ARGUMENT...]
# With no series of the host named it tests 0.23 and 0.35. `fast` leaves out the engines and the
# slowest tests; `full` adds further engine variants, and 0.26 and 0.30. Those two share 0.23's
# adapter, so of the variants they run only one for each feature and those that differ by release.
set -euo pipefail
cd "$(dirname "$0")/.."

hosts=(0.23 0.35) named=
case "${1:-}" in 0.[0-9]*) named=$1 && shift ;; esac
form=${1:-} wanted="not npu and not extended"
case $form in
fast) hosts=(0.23) wanted="not engine and not slow and not extended" && shift ;;
full) hosts=(0.23 0.26 0.30 0.35) wanted="not npu" && shift ;;
esac
[[ -z $named ]] || hosts=("$named")

for host in "${hosts[@]}"; do
    scripts/setup.sh "$host"
    venv=.venv marks=$wanted
    [[ $host == 0.23 ]] || venv=.venv-$host
    if [[ $form == full && $host == 0.@(23|35) && ! -d $venv/ray ]]; then
        "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps \
            --target "$venv/ray" ray==2.61.0
    elif [[ $form == full && $host == 0.@(26|30) && -z $named ]]; then
        marks+=" and (not extended or runs or by_release)"
    fi
    if [[ $host != "${hosts[0]}" ]]; then
        marks+=" and engine" # What does not depend on the host runs once.
    elif ! compgen -G "$venv/reference/torch_npu-*.whl" >/dev/null; then
        # One test reads the list of the NPU's operators from this wheel.
        "$venv/bin/pip" download --quiet --disable-pip-version-check --no-deps \
            --dest "$venv/reference" torch_npu==2.10.0.post4
    fi
    if [[ $host == "${hosts[0]}" ]] && command -v apt-get >/dev/null; then
        scripts/fetch_prometheus.sh "$venv/prometheus"
    fi
    OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 "$venv/bin/ascend-spec" emulate \
        pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$marks" "$@"
done
