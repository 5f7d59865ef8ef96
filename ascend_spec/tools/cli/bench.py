"""Defines `ascend-spec bench`, which measures what verification costs on this machine."""

import argparse
import os
from functools import partial
from typing import Any

from ascend_spec import emulator
from ascend_spec.tools import ToolError
from ascend_spec.tools.cli.arguments import add_command, listed, number
from ascend_spec.tools.cli.device import has_host, has_npu, use_npu_or_emulator
from ascend_spec.tools.cli.output import print_report, stdout_to_stderr

CONTENDERS = ("host", "torch", "triton")
EXAMPLES = """\
examples:
  ascend-spec bench
  ascend-spec bench --json > bench.json
  ascend-spec bench --cases temperature,top-p --batch 16,640 --vocab 262144 --only torch
"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "bench", "time verification beside the host's sampler", EXAMPLES)
    parser.set_defaults(run=run)
    add, sizes = parser.add_argument, listed(number(int, 1))
    add("--cases", type=listed(str), metavar="NAME,NAME", help="default: all")
    add("--batch", type=sizes, default=[1, 16, 64], metavar="N,N", help="default: 1,16,64")
    add(
        "--count-at",
        type=listed(number(int, 0)),
        metavar="N,N",
        help="on a CPU, batch sizes at which to count launches and bytes; default: 1; 0 for none",
    )
    add(
        "--only",
        type=listed(str),
        default=CONTENDERS,
        metavar="NAME,NAME",
        help=f"any of {', '.join(CONTENDERS)}; default: all",
    )
    add("--vocab", type=number(int, 2, 1 << 20), default=151_936, metavar="V")
    add("--drafts", type=number(int, 1, 32), default=3, metavar="K")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")


def run(args: argparse.Namespace) -> int:
    import torch

    from ascend_spec.tools.bench.suite import Suite
    from ascend_spec.trial.workloads import CASES

    if unknown := set(args.cases or ()) - CASES.keys():
        raise ToolError(f"no case {unknown.pop()!r}. The cases are {', '.join(CASES)}.")
    if unknown := set(args.only).difference(CONTENDERS):
        raise ToolError(f"--only takes {', '.join(CONTENDERS)}, got {unknown.pop()!r}.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if has_npu() and not emulator.is_active():
        device = "npu"
    if args.count_at and device != "cpu":
        raise ToolError("counts need Triton's interpreter: run this under `ascend-spec emulate`.")
    with_host = "host" in args.only and has_host() and device != "cuda"
    if with_host:
        use_npu_or_emulator(args)
    counted = [size for size in args.count_at or [1] if size and device == "cpu"]
    suite = Suite(torch.device(device), with_host, args.only, args.vocab, args.drafts, args.dtype)
    # Rows are printed as they finish: to stdout, which the host's logs are kept from, unless it is
    # for the JSON.
    with open(os.dup(2 if args.json else 1), "w") as lines:
        try:
            with stdout_to_stderr():
                write = partial(print, file=lines, flush=True)
                suite.run(args.cases or list(CASES), args.batch, counted, write)
        finally:
            if args.json and suite.results:
                print_report(suite.report())
    return 0
