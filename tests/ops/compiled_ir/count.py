"""Counts the busiest core's work in one step, for the plugin's kernels and those of host 0.35.

`scripts/count_kernels.sh` runs it. A figure is the sum, over a step's kernels, of the most that any
of 48 cores does in each. Torch's operators are only numbered.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ascend_spec.emulator import modules

# The emulator would make stock Triton look like triton-ascend, and here it is the real one.
modules._finder.edits.pop("triton")

from ascend_spec.hosts.v2 import standalone  # noqa: E402
from ascend_spec.ops.interface import MAX_RING_SIZE  # noqa: E402
from ascend_spec.ops.noise import MAX_VOCAB  # noqa: E402
from ascend_spec.ops.triton_backend import TritonBackend  # noqa: E402
from ascend_spec.step.lookup import Lookup, write_contexts  # noqa: E402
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


def lookup_step(size: int, is_repetitive: bool) -> Callable[[], object]:
    """Returns a step of 3+4 on full contexts, whose tokens follow Zipf's law.

    In the costliest, every span has a longest match.
    """
    draw, cpu = np.random.default_rng(0), torch.device("cpu")
    texts = draw.zipf(1.2, (size, MAX_RING_SIZE)) % MAX_VOCAB * (not is_repetitive)
    lookup = Lookup(TritonBackend(cpu, CORES), size, 10**6, cpu)
    write_contexts(lookup.contexts, dict(enumerate(texts)))
    # The step copies a passage, as in an edit.
    steps = iter(torch.from_numpy(texts[:, 1000:1040]).split(20, dim=1))

    def step() -> object:
        tokens = next(steps)
        return lookup.run([*range(size)], tokens[:, :17].contiguous(), tokens[:, 17:], 4, None)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", default="greedy,temperature,sampled-drafts,top-k+top-p,top-p,lookup"
    )
    parser.add_argument("--batch", default="1,16")
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--drafts", type=int, default=3)
    given, cpu = parser.parse_args(), torch.device("cpu")
    print(f"| {_COLUMNS} | Torch operators |\n" + "|---" * 8 + "|")
    with executing() as launches, torch.inference_mode():
        for case in given.cases.split(","):
            for size in map(int, given.batch.split(",")):
                if case.endswith("lookup"):
                    make = partial(lookup_step, size, case == "repetitive-lookup")
                    print(f"| {' | '.join([case, str(size), 'plugin', *cells(make, launches)])} |")
                    continue
                shape = size, given.drafts, given.vocab
                work = make_workload(CASES[case], *shape, torch.bfloat16, cpu)
                plugin = partial(standalone.plugin_sampler, work, TritonBackend(cpu, CORES))
                makers = {"plugin": plugin, "host 0.35": partial(standalone.host_sampler, work)}
                for who, make in makers.items():
                    row = [case, str(size), who, *cells(make, launches)]
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
