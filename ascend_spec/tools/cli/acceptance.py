"""Defines `ascend-spec acceptance`, which measures whether speculation pays."""

import argparse
import json
import os
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ascend_spec import emulator
from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance import judge
from ascend_spec.tools.acceptance.causes import likely_causes, room_for_lookup
from ascend_spec.tools.acceptance.judge import Gate
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.acceptance.render import EMULATED, render, render_comparison, render_payoffs
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.acceptance.saved import read_saved
from ascend_spec.tools.cli.arguments import add_command, listed, number
from ascend_spec.tools.cli.device import use_npu_or_emulator
from ascend_spec.tools.cli.output import (
    FAILED,
    check_plot,
    complain,
    print_report,
    stdout_to_stderr,
)
from ascend_spec.tools.cli.traffic import SAMPLING_FLAGS, add_traffic_flags, prompts_of, seed_flags
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.secrecy import Secrets, flag_name, shown_model
from ascend_spec.tools.text import printable

EXAMPLES = """\
With --model, other flags go to vLLM: --speculative-config, --additional-config and so on.
A server's API key is read from VLLM_API_KEY or OPENAI_API_KEY.
Exit codes: 0; 1 if a gate is missed or --watch raises its alarm; 2 if it could not run.

examples:
  ascend-spec acceptance --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'
  ascend-spec acceptance --url http://127.0.0.1:8000 --prompts question.jsonl --json > run.json
  ascend-spec acceptance --from run.json --compare stock.json --plot acceptance.png
  ascend-spec acceptance --from server.log --expect 0.62,0.40,0.27 --tolerance 0.06
  ascend-spec acceptance --url $REPLICA_1 --url $REPLICA_2 --at-least 2.2
"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "acceptance", "measure how many drafts are accepted", EXAMPLES)
    parser.set_defaults(run=run, engine_flags=[])
    count, rate = number(int, 1), number(float, 0, 1)
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}

    add = parser.add_argument_group("source").add_argument
    add("--model", help="start an engine here; with --url, the name of the served model")
    add("--url", nargs="+", action="extend", help="a server or PROXY,DECODE; or each of a fleet")
    add("--from", dest="saved", **files, help="/metrics text, logs, benchmark JSON or reports")
    add("--replicas", action="store_true", help="each --from file is of another process")

    add = parser.add_argument_group("requests").add_argument
    add_traffic_flags(add, temperature=0)
    add("--repeat", type=count, metavar="N", help="send each prompt N times; default: 1")
    add("--concurrency", type=count, metavar="N", help="requests at once; default: 16")
    add("--time-at", type=listed(count), metavar="N,N", help="also time these batch sizes")
    add("--timeout", type=number(float, 0.001), default=300, metavar="S", help="default: 300")

    add = parser.add_argument_group("verdicts").add_argument
    add("--compare", **files, help="other runs, one a file")
    add("--baseline", **files, help="timings without speculation, for the speed-up and the best K")
    add("--expect", type=listed(rate), metavar="R,R", help="cumulative rates per position")
    add("--tolerance", type=rate, default=0.05, help="for --expect; default: 0.05")
    floors = listed(number(float, 0, 256))
    add("--at-least", type=floors, metavar="R,R", help="the least such rates, or one mean length")
    add("--watch", action="store_true", help="send nothing; stop when acceptance collapses")
    add("--interval", type=number(float, 0.01), default=10, metavar="S", help="default: 10")

    add = parser.add_argument_group("output").add_argument
    add("--plot", type=Path, metavar="FILE", help="a .png or .svg file")


def run(args: argparse.Namespace) -> int:
    _check(args)
    if not (args.url or args.saved):  # It may start afresh, and a pipe can be read only once.
        use_npu_or_emulator(args)
    others = [read_saved([path], args.encoding) for path in args.compare or ()]
    baseline = args.baseline and read_saved(args.baseline, args.encoding)
    if args.saved:
        return _present(
            args, read_saved(args.saved, args.encoding, args.replicas), others, baseline
        )
    report = Report(shown_model(args.model or ""))
    secrets = Secrets(ServeCommand({}, [args.model, *args.engine_flags]) if args.model else None)
    try:
        with secrets.hiding_errors():
            alarm = _measure(args, report, secrets)
    except (KeyboardInterrupt, ToolError) as error:
        report.complete = bool(args.watch) and isinstance(error, KeyboardInterrupt)
        if report.counts.drafts or report.timings:
            print_report(report.to_json() if args.json else render(report))
        if report.complete:  # That is how a watch ends.
            complain("the watch ended without an alarm.")
            return 0
        raise
    if alarm:
        complain(f"ALARM: {alarm}.")
        args.expect = args.at_least = None
    return _present(args, report, others, baseline) or (FAILED if alarm else 0)


def _check(args: argparse.Namespace) -> None:
    if bool(args.saved) == bool(args.url or args.model):
        raise ToolError("give one source: --model, --url or --from. See --help.")
    if args.engine_flags and (args.saved or args.url):
        raise ToolError(
            f"unknown flag {flag_name(args.engine_flags[0])}; vLLM's own need --model alone."
        )
    if args.watch and not args.url:
        raise ToolError("--watch needs --url.")
    if args.replicas and not args.saved:
        raise ToolError("--replicas needs --from.")
    if args.at_least and len(args.at_least) > 1 and max(args.at_least) > 1:
        raise ToolError("--at-least takes rates up to 1, or one mean length.")
    if args.time_at and args.url and len(args.url) > 1:
        raise ToolError("--time-at times one server. Give one --url.")
    sending = ("prompts", "num_prompts", "seed", "repeat", "concurrency", "time_at")
    for name in (*sending, *SAMPLING_FLAGS):
        if getattr(args, name) is not None and (args.saved or args.watch):
            flag, mode = name.replace("_", "-"), "--from" if args.saved else "--watch"
            raise ToolError(f"--{flag} has no effect with {mode}, which sends no requests.")
    if args.baseline and not (args.saved or args.time_at):
        raise ToolError("--baseline needs timings of this run too. Add --time-at.")
    speculates = any(flag.startswith(("--spec", "-sc", "--config")) for flag in args.engine_flags)
    if args.model and not (args.url or speculates or args.time_at):
        raise ToolError("--model needs --speculative-config, or --time-at to time a baseline.")
    check_plot(args.plot)


def _measure(args: argparse.Namespace, report: Report, secrets: Secrets) -> str | None:
    from ascend_spec.tools.acceptance.measure import Measurement

    prompts = [] if args.watch else _prompts(args, report)
    sizes = args.concurrency or 16, args.time_at or []
    if args.url:
        from ascend_spec.tools.acceptance.server import ServerSource
        from ascend_spec.tools.acceptance.watch import watch
        from ascend_spec.tools.client import Client

        clients = [Client(url, args.timeout, args.model) for url in dict.fromkeys(args.url)]
        report.source = ", ".join(client.address for client in clients)
        # A list, so that a replica that is down shows before any is measured.
        report.emulated = True in [emulator.METRIC in client.metrics() for client in clients]
        servers = [ServerSource(client) for client in clients]
        if args.watch:
            return watch(servers, report, args.interval, _expected_gain(args))
        for server in servers:
            Measurement(server, report, prompts).run(*sizes)
        return None

    report.emulated = emulator.is_active()
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # It halves the start-up.
    with stdout_to_stderr():
        from ascend_spec.tools.acceptance.engine import EngineSource, parse_flags

        engine_args = parse_flags(["--model", args.model, *seed_flags(args), *args.engine_flags])
        if speculative := engine_args.speculative_config:
            report.describe({"speculative_config": json.dumps(secrets.shown(speculative, ""))})
        with closing(EngineSource(engine_args)) as engine:
            Measurement(engine, report, prompts).run(*sizes)
    return None


def _prompts(args: argparse.Namespace, report: Report) -> list[Prompt]:
    prompts, settings = prompts_of(args, 0.0, report.note)
    prompts *= args.repeat or 1
    report.describe(settings | ({} if args.seed is None else {"seed": args.seed}))
    if args.url and args.seed is not None:  # A local engine takes it as vLLM's own flag.
        prompts = [
            replace(prompt, sampling=prompt.sampling | {"seed": args.seed + index})
            for index, prompt in enumerate(prompts)
        ]
    if settings["temperature"] == 0:
        report.note("At temperature 0 this cannot show what sampled drafts gain.")
    elif any("seed" in prompt.sampling for prompt in prompts):
        report.note("Requests with a seed draft `coupled`, which gains less than sampled drafts.")
    return prompts


def _expected_gain(args: argparse.Namespace) -> float | None:
    """Returns what `--expect` or `--at-least` asks for, in accepted tokens per draft, or None."""
    if not (wanted := args.expect or args.at_least):
        return None
    return float(wanted[0] - 1 if wanted[0] > 1 else sum(wanted))


def _present(
    args: argparse.Namespace, report: Report, others: list[Report], baseline: Report | None
) -> int:
    has_gate = args.expect or args.at_least
    judged = others or baseline or has_gate or args.plot
    if not report.counts.drafts and (judged or not report.timings):
        skipped = [note for note in report.notes if note.startswith("Skipped")]
        cause = f"{report.source} made no drafts, so there is no acceptance to report."
        raise ToolError(" ".join([cause, *skipped]))
    data, parts, misses = report.to_json(), [render(report)], []

    def remark(kind: str, remarks: list[str]) -> None:
        if remarks:
            data[f"{kind}s"] = remarks
            parts.append("\n".join(f"{kind}: {printable(text)}" for text in remarks))

    try:
        remark("hint", [*likely_causes(report, others), *room_for_lookup(report)])
        references = [*others, *([baseline] if baseline else [])]
        remark("warning", [text for run in references for text in judge.differences(report, run)])
        for other in others:
            comparison = judge.compare(report, other)
            data.setdefault("comparison", asdict(comparison))
            data.setdefault("comparisons", []).append(asdict(comparison))
            parts.append(render_comparison(comparison))
            if comparison.time_ratios and (report.emulated or other.emulated):
                parts[-1] += f" {EMULATED}"
        if baseline:
            payoffs = judge.payoffs(report, baseline)
            data["speedups"] = [asdict(payoff) for payoff in payoffs]
            data["draft_len_schedule"] = judge.schedule(payoffs)
            parts.append(render_payoffs(payoffs, report.emulated or baseline.emulated))
        if has_gate:
            gate = Gate(args.expect or (), args.tolerance, args.at_least or ())
            data["expectation_misses"] = misses = gate.misses(report)
            verdict = f"FAIL: {'; '.join(misses)}." if misses else "PASS: rates as expected."
            parts.append(printable(verdict))
    finally:  # A verdict that cannot be reached must not lose the measurement.
        print_report(data if args.json else "\n\n".join(parts))
    if args.plot:
        from ascend_spec.tools.acceptance.plot import save_plot

        save_plot(report, others, args.plot)
    return FAILED if misses else 0
