"""Defines `ascend-spec qualify`, which says whether to deploy a command with the plugin."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ascend_spec import emulator
from ascend_spec.tools import ToolError
from ascend_spec.tools.cli.arguments import add_command, listed, number
from ascend_spec.tools.cli.device import PROGRAM, use_npu_or_emulator
from ascend_spec.tools.cli.output import FAILED, check_plot, complain, print_report
from ascend_spec.tools.cli.traffic import add_traffic_flags, prompts_of
from ascend_spec.tools.client import Client
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.launch.serve_words import OF_SPECULATION
from ascend_spec.tools.qualify import render
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, STOCK, Results
from ascend_spec.tools.qualify.secrecy import Secrets
from ascend_spec.tools.qualify.servers import check_it_stands_alone
from ascend_spec.tools.qualify.session import Session
from ascend_spec.tools.qualify.verdict import GO, INCONCLUSIVE, NO_GO, Judgement

EXIT_CODES = {GO: 0, NO_GO: FAILED, INCONCLUSIVE: 3}
EXAMPLES = """\
It starts the command three times on loopback: without speculation, as the stock host, and with the
plugin. The devices must be free. Put its own flags before the command.
Exit codes: 0 go, 1 no-go, 3 inconclusive; 2 if it could not run.

examples:
  ascend-spec qualify vllm serve MODEL --tensor-parallel-size 8 --speculative-config ...
  ascend-spec qualify --minutes 30 --prompts question.jsonl launch.sh
  ascend-spec qualify --url $PLUGIN --stock-url $STOCK --no-speculation-url $PLAIN
"""
_CONCURRENCIES = (1, 8, 32)
_SECONDS_TO_END = 15  # For stopping the last server.


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "qualify", "say whether to deploy a command", EXAMPLES)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--minutes", type=number(float, 0.05), default=45, help="the most to take; default: 45")
    add_traffic_flags(add, temperature=None)
    sizes = listed(number(int, 1))
    add("--concurrency", type=sizes, metavar="N,N", help="default: 1,8,32, up to --max-num-seqs")
    add("--timeout", type=number(float, 0.001), default=300, metavar="S", help="default: 300")
    add("--plot", type=Path, metavar="FILE", help="also a .png or .svg file")
    add("command", nargs=argparse.REMAINDER, metavar="vllm serve ...", help="or its script")
    running = "For a proxy, give PROXY_URL,DECODE_NODE_URL."
    add = parser.add_argument_group("servers that are running", running).add_argument
    add("--url", help="with the plugin")
    add("--stock-url", metavar="URL", help="the same, with ASCEND_SPEC=0")
    add("--no-speculation-url", metavar="URL", help="the same, without --speculative-config")


def run(args: argparse.Namespace) -> int:
    check_plot(args.plot)
    running, command = _running(args), _command(args)
    if command is not None:
        command.enter_its_environment()
    start, secrets = time.monotonic(), Secrets(command, os.environ)
    # What it says of a file of prompts may quote them, so that stays out of the report.
    prompts, settings = prompts_of(args, None, complain)
    results = Results(sorted(set(args.concurrency or _concurrencies(command))))
    results.emulated = emulator.is_active() and not running
    results.settings = {"temperature": "the server's", **settings}
    if command is not None:
        results.settings = {"command": secrets.shown(command), **results.settings}
        results.notes += command.notes

    def say(doing: str) -> None:
        minutes = f"{(time.monotonic() - start) / 60:.1f} of {args.minutes:g} min"
        print(f"[{minutes}] {doing}", file=sys.stderr, flush=True)

    logs = Path(tempfile.mkdtemp(prefix="ascend-spec-qualify-"))
    seconds = 60 * args.minutes
    # Its servers are in sessions of their own, so a closed terminal would not end them.
    on_hangup = signal.signal(signal.SIGHUP, signal.default_int_handler)
    if on_hangup == signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, on_hangup)
    try:
        doctor = [*PROGRAM, "doctor"]
        session = Session(results, command, running, prompts, logs, args.timeout, say, doctor)
        session.run(start + seconds - min(_SECONDS_TO_END, seconds / 10))
    finally:
        signal.signal(signal.SIGHUP, on_hangup)
        if any(run.failure for run in results.runs.values()) and not running:
            complain(f"the servers' logs are in {logs}. They may hold prompts and secrets.")
        else:
            shutil.rmtree(logs)
        if results.runs or results.complete:
            report = secrets.hidden_in(render.to_json(results))
            print_report(report if args.json else render.render(report))
            if args.plot:
                render.save_plot(report, args.plot)
    return EXIT_CODES[Judgement(results).verdict()[0]]


def _running(args: argparse.Namespace) -> dict[str, Client]:
    def client_of(urls: str) -> Client:
        url, _, behind = urls.partition(",")
        return Client(url, args.timeout, behind=Client(behind, args.timeout) if behind else None)

    urls = {PLAIN: args.no_speculation_url, STOCK: args.stock_url, PLUGIN: args.url}
    if any(urls.values()) and not (args.url and (args.stock_url or args.no_speculation_url)):
        raise ToolError("give --url with --stock-url and --no-speculation-url, to compare it with.")
    return {role: client_of(url) for role, url in urls.items() if url}


def _command(args: argparse.Namespace) -> ServeCommand | None:
    if not (args.command or args.url):
        raise ToolError("give a `vllm serve` command, its script, or --url. See --help.")
    if not args.command:
        return None
    if not args.url:  # It may start afresh, and a pipe can be read only once.
        use_npu_or_emulator(args)
    command = ServeCommand.parse(args.command).with_its_config_file()
    if not any(OF_SPECULATION.fullmatch(flag.name) for flag in command.flags):
        raise ToolError("the command does not speculate. Add --speculative-config.")
    if not args.url:
        check_it_stands_alone(command)
    return command


def _concurrencies(command: ServeCommand | None) -> list[int]:
    stated = [
        v for f in (command.flags if command else ()) if f.name == "max-num-seqs" for v in f.values
    ]
    most = int(stated[-1]) if stated and stated[-1].isdigit() else _CONCURRENCIES[-1]
    return [min(size, max(most, 1)) for size in _CONCURRENCIES]
