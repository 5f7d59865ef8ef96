"""`ascend-spec acceptance`: is speculation paying?"""

import argparse
import os
from contextlib import closing
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ascend_spec import emulator
from ascend_spec.acceptance import judge
from ascend_spec.acceptance.prompts import BUILT_IN, read_prompts
from ascend_spec.acceptance.render import render, render_comparison, render_payoffs
from ascend_spec.acceptance.report import Report
from ascend_spec.acceptance.saved import read_saved
from ascend_spec.cli.common import (
    FAILED,
    add_command,
    complain,
    listed,
    number,
    print_json,
    stdout_to_stderr,
    use_npu_or_emulator,
)
from ascend_spec.tools import ToolError

EXAMPLES = """\
With --model, other flags go to vLLM: --speculative-config, --additional-config, --seed and so on.
A server's API key is read from VLLM_API_KEY or OPENAI_API_KEY.
Exit codes: 0; 1 if --expect is missed or --watch raises its alarm; 2 if it could not run.

examples:
  ascend-spec acceptance --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'
  ascend-spec acceptance --url http://127.0.0.1:8000 --prompts question.jsonl --json > run.json
  ascend-spec acceptance --from run.json --compare stock.json --plot acceptance.png
  ascend-spec acceptance --from server.log --expect 0.62,0.40,0.27 --tolerance 0.06
"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "acceptance", "measure how many drafts are accepted", EXAMPLES)
    parser.set_defaults(run=run, engine_flags=[])
    count, rate = number(int, 1), number(float, 0, 1)
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}

    add = parser.add_argument_group("source").add_argument
    add("--model", help="start an engine here; with --url, the name of the served model")
    add("--url", help="a running server")
    add("--from", dest="saved", **files, help="/metrics text, logs, benchmark JSON or reports")

    add = parser.add_argument_group("requests").add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON, CSV or text")
    add("--repeat", type=count, metavar="N", help="send each prompt N times; default: 1")
    add("--temperature", type=number(float, 0), metavar="T", help="default: 0")
    add("--max-tokens", type=count, metavar="N", help="default: 128")
    add("--concurrency", type=count, metavar="N", help="requests at once; default: 16")
    add("--time-at", type=listed(count), metavar="N,N", help="also time these batch sizes")
    add("--timeout", type=number(float, 0.001), default=300, metavar="S", help="default: 300")

    add = parser.add_argument_group("verdicts").add_argument
    add("--compare", **files, help="another run")
    add("--baseline", **files, help="timings without speculation, for the speed-up and the best K")
    add("--expect", type=listed(rate), metavar="R,R", help="cumulative rates per position")
    add("--tolerance", type=rate, default=0.05, help="for --expect; default: 0.05")
    add("--watch", action="store_true", help="send nothing; stop when acceptance collapses")
    add("--interval", type=number(float, 0.01), default=10, metavar="S", help="default: 10")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print only JSON on stdout")
    add("--plot", type=Path, metavar="FILE", help="a .png or .svg file")


def run(args: argparse.Namespace) -> int:
    _check(args)
    other, baseline = (paths and read_saved(paths) for paths in (args.compare, args.baseline))
    if args.saved:
        return _present(args, read_saved(args.saved), other, baseline)
    report = Report(args.model)
    try:
        alarm = _measure(args, report)
    except (KeyboardInterrupt, ToolError):
        report.complete = False
        if report.counts.drafts or report.timings:
            print_json(report.to_json()) if args.json else print(render(report))
        raise
    if alarm:
        complain(f"ALARM: {alarm}.")
        args.expect = None
    return _present(args, report, other, baseline) or (FAILED if alarm else 0)


def _check(args: argparse.Namespace) -> None:
    if bool(args.saved) == bool(args.url or args.model):
        raise ToolError("give one source: --model, --url or --from. See --help.")
    if args.engine_flags and (args.saved or args.url):
        raise ToolError(f"unknown flag {args.engine_flags[0]}; vLLM's own need --model alone.")
    if args.watch and not args.url:
        raise ToolError("--watch needs --url.")
    for name in ("prompts", "repeat", "temperature", "max_tokens", "concurrency", "time_at"):
        if getattr(args, name) is not None and (args.saved or args.watch):
            flag, mode = name.replace("_", "-"), "--from" if args.saved else "--watch"
            raise ToolError(f"--{flag} has no effect with {mode}, which sends no requests.")
    if args.baseline and not (args.saved or args.time_at):
        raise ToolError("--baseline needs timings of this run too. Add --time-at.")
    speculates = any(flag.startswith(("--spec", "-sc", "--config")) for flag in args.engine_flags)
    if args.model and not (args.url or speculates or args.time_at):
        raise ToolError("--model needs --speculative-config, or --time-at to time a baseline.")
    if args.plot:
        if args.plot.suffix.lower() not in (".png", ".svg") or not args.plot.parent.is_dir():
            raise ToolError(
                f"--plot takes a .png or .svg file in a folder that exists: {args.plot}"
            )
        if find_spec("matplotlib") is None:
            raise ToolError("--plot needs matplotlib: pip install matplotlib")


def _measure(args: argparse.Namespace, report: Report) -> str | None:
    from ascend_spec.acceptance.measure import Measurement, Source

    prompts = read_prompts(args.prompts or BUILT_IN) * (args.repeat or 1)
    sampling = {"temperature": args.temperature or 0.0, "max_tokens": args.max_tokens or 128}

    def measure(source: Source) -> None:
        measurement = Measurement(source, report, prompts, sampling)
        measurement.run(args.concurrency or 16, args.time_at or [])

    if args.url:
        from ascend_spec.acceptance.server import ServerSource
        from ascend_spec.acceptance.watch import watch
        from ascend_spec.tools.client import Client

        client = Client(args.url, args.timeout, args.model)
        report.source, report.emulated = client.address, emulator.METRIC in client.metrics()
        if args.watch:
            expected = sum(args.expect) if args.expect else None
            return watch(ServerSource(client), report, args.interval, expected)
        measure(ServerSource(client))
        return None

    use_npu_or_emulator(args)
    report.emulated = emulator.is_active()
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # It halves the start-up.
    with stdout_to_stderr():
        from ascend_spec.acceptance.engine import EngineSource

        with closing(EngineSource(["--model", args.model, *args.engine_flags])) as engine:
            measure(engine)
    return None


def _present(
    args: argparse.Namespace, report: Report, other: Report | None, baseline: Report | None
) -> int:
    judged = other or baseline or args.expect or args.plot
    if not report.counts.drafts and (judged or not report.timings):
        raise ToolError(f"{report.source} made no drafts, so there is no acceptance to report.")
    data, parts, misses = report.to_json(), [render(report)], []
    try:
        if other:
            comparison = judge.compare(report.counts, other)
            data["comparison"] = asdict(comparison)
            parts.append(render_comparison(comparison))
        if baseline:
            payoffs = judge.payoffs(report, baseline)
            data["speedups"] = [asdict(payoff) for payoff in payoffs]
            data["draft_len_schedule"] = judge.schedule(payoffs)
            parts.append(render_payoffs(payoffs, report.emulated or baseline.emulated))
        if args.expect:
            data["expectation_misses"] = misses = judge.misses(
                report.counts, args.expect, args.tolerance
            )
            parts.append(f"FAIL: {'; '.join(misses)}." if misses else "PASS: rates as expected.")
    finally:  # A verdict that cannot be reached must not lose the measurement.
        print_json(data) if args.json else print("\n\n".join(parts))
    if args.plot:
        from ascend_spec.acceptance.plot import save_plot

        save_plot(report, other, args.plot)
    return FAILED if misses else 0
