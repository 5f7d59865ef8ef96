"""Counts the busiest core's work in one step, for the plugin's kernels and those of host 0.35.

`scripts/count_kernels.sh` runs it. A figure is the sum, over a step's kernels, of the most that any
of 48 cores does in each. Torch's operators are only numbered.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from ascend_spec.emulator import modules

# The emulator would make stock Triton look like triton-ascend, and here it is the real one.
modules._finder.edits.pop("triton")

from ascend_spec.hosts.v2 import standalone  # noqa: E402
from ascend_spec.ops.triton_backend import TritonBackend  # noqa: E402
from ascend_spec.tools.bench.counting import count_work  # noqa: E402
from ascend_spec.trial.workloads import CASES, make_workload  # noqa: E402
from tests.ops.compiled_ir.compiler import CompileError  # noqa: E402
from tests.ops.compiled_ir.device import CORES, Launch, executing  # noqa: E402

_COLUMNS = "Case | Batch | Sampler | Kernels | Vector repeats | KiB moved | Scalar operations"


def cells(make: Callable[[], Callable[[], object]], launches: list[Launch]) -> list[str]:
    try:
        step = make()
        step()  # The first step uploads what later ones reuse.
        launches.clear()
        operators = count_work(step).launches
    except CompileError as error:
        return [f"{error.kernel} does not compile here", "", "", "", ""]

    def busiest(name: str) -> int:
        return sum(max(counts[name] for counts in launch.by_core) for launch in launches)

    figures = busiest("repeats"), busiest("bytes") >> 10, busiest("scalar operations"), operators
    return [f"{figure:,}" for figure in (len(launches), *figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="greedy,temperature,sampled-drafts,top-k+top-p,top-p")
    parser.add_argument("--batch", default="1,16")
    parser.add_argument("--vocab", type=int, default=151_936)
    given, cpu = parser.parse_args(), torch.device("cpu")
    print(f"| {_COLUMNS} | Torch operators |\n" + "|---" * 8 + "|")
    with executing() as launches, torch.inference_mode():
        for case in given.cases.split(","):
            for size in map(int, given.batch.split(",")):
                work = make_workload(CASES[case], size, 3, given.vocab, torch.bfloat16, cpu)
                plugin = partial(standalone.plugin_sampler, work, TritonBackend(cpu, CORES))
                makers = {"plugin": plugin, "host 0.35": partial(standalone.host_sampler, work)}
                for who, make in makers.items():
                    row = [case, str(size), who, *cells(make, launches)]
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
