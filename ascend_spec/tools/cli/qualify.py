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

from ascend_spec.tools import ToolError
from ascend_spec.tools.cli.arguments import add_command, listed, number
from ascend_spec.tools.cli.device import PROGRAM, use_npu_or_emulator
from ascend_spec.tools.cli.output import (
    CANNOT_RUN,
    FAILED,
    UNDECIDED,
    check_plot,
    complain,
    print_report,
)
from ascend_spec.tools.cli.traffic import SAMPLING_FLAGS, add_traffic_flags, prompts_of
from ascend_spec.tools.client import Client
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.launch.serve_words import OF_SPECULATION
from ascend_spec.tools.qualify import render, saved
from ascend_spec.tools.qualify.examination import deployment_at
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, STOCK, Results, Role, named
from ascend_spec.tools.qualify.servers import check_it_stands_alone
from ascend_spec.tools.qualify.session import Session
from ascend_spec.tools.qualify.verdict import GO, INCONCLUSIVE, NO_GO
from ascend_spec.tools.secrecy import Secrets

EXIT_CODES = {GO: 0, NO_GO: FAILED, INCONCLUSIVE: UNDECIDED}
EXAMPLES = """\
It compares three servers: with the plugin, as the stock host, and without speculation. Given a
command, it starts each on loopback, so the devices must be free. Put its own flags before that.
Exit codes: 0 go, or saved; 1 no-go; 3 inconclusive; 2 if it could not run.

examples:
  ascend-spec qualify vllm serve MODEL --tensor-parallel-size 8 --speculative-config ...
  ascend-spec qualify --prompts question.jsonl launch.sh
  ascend-spec qualify --url $PROXY,$DECODE --save plugin.json    # and so for the other two
  ascend-spec qualify --from plugin.json stock.json plain.json
  ascend-spec qualify --url $PLUGIN --stock-url $STOCK --no-speculation-url $PLAIN
"""
_CONCURRENCIES = (1, 8, 32)
_ROLES: dict[str, Role] = {"plugin": PLUGIN, "stock": STOCK, "no-speculation": PLAIN}


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "qualify", "say whether to deploy a command", EXAMPLES)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--minutes", type=number(float, 0.05), help="the most to take, with the starts")
    add_traffic_flags(add, temperature=None)
    sizes = listed(number(int, 1))
    add("--concurrency", type=sizes, metavar="N,N", help="default: 1,8,32, up to --max-num-seqs")
    add("--timeout", type=number(float, 0.001), default=300, metavar="S", help="default: 300")
    add("--plot", type=Path, metavar="FILE", help="also a .png or .svg file")
    add("command", nargs=argparse.REMAINDER, metavar="vllm serve ...", help="or its script")
    running = "For a proxy, give PROXY_URL,DECODE_NODE_URL, with every decode node."
    add = parser.add_argument_group("deployments that are running", running).add_argument
    add("--url", help="with the plugin; or, with --save alone, in any role")
    add("--stock-url", metavar="URL", help="the same, with ASCEND_SPEC=0")
    add("--no-speculation-url", metavar="URL", help="the same, without --speculative-config")
    add = parser.add_argument_group("one deployment at a time").add_argument
    add("--save", type=Path, metavar="FILE", help="keep the measurements in this new file")
    add("--role", choices=_ROLES, help="of the deployment; default: what it shows")
    add(
        "--from",
        dest="saved",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="judge those",
    )


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.saved:
        return _present(args, saved.read_together(args.saved))
    command = _command(args)
    if command is not None:
        command.enter_its_environment()
    secrets = Secrets(command)
    # What it says of a file of prompts may quote them, so that stays out of the report.
    prompts, settings = prompts_of(args, None, complain)
    running, start = _running(args), time.monotonic()
    results = Results(sorted(set(args.concurrency or _concurrencies(command))))
    results.settings = {"temperature": "the server's", **settings}
    if command is not None:
        results.command, results.notes = secrets.command, list(command.notes)

    def say(doing: str) -> None:
        print(f"[{(time.monotonic() - start) / 60:.1f} min] {doing}", file=sys.stderr, flush=True)

    logs = Path(tempfile.mkdtemp(prefix="ascend-spec-qualify-"))
    # Its servers are in sessions of their own, so a closed terminal would not end them.
    on_hangup = signal.signal(signal.SIGHUP, signal.default_int_handler)
    if on_hangup == signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, on_hangup)
    try:
        session = Session(results, prompts, secrets, logs, args.minutes, say)
        if command and (trouble := session.ask_the_doctor([*PROGRAM, "doctor"], command)):
            if not running:
                raise ToolError(trouble)
            results.note(f"`doctor` could not run here: {trouble}")
        if running:
            session.measure_running(running)
        elif command:
            session.start_and_measure(command, args.timeout)
    finally:
        signal.signal(signal.SIGHUP, on_hangup)
        if any(run.failure for runs in results.runs.values() for run in runs) and not running:
            complain(f"the servers' logs are in {logs}. They may hold prompts and secrets.")
        else:
            shutil.rmtree(logs)
        code = CANNOT_RUN
        if args.save and results.deployments():
            saved.save(results, args.save)
        if results.deployments() or results.complete:
            code = (
                _say_what_is_saved(args, results) if len(running) == 1 else _present(args, results)
            )
    return code


def _present(args: argparse.Namespace, results: Results) -> int:
    report = render.to_json(results)
    print_report(report if args.json else render.render(report))
    if args.plot:
        render.save_plot(report, args.plot)
    return EXIT_CODES[report["verdict"].split()[0]]


def _say_what_is_saved(args: argparse.Namespace, results: Results) -> int:
    ((role, (run,)),) = results.runs.items()
    figures = render.figures_of(results)
    if args.json:
        print_report({"role": role, "failure": run.failure, "figures": figures})
    elif run.deployment:
        lines = [*render.figure_lines(figures), *(f"note: {note}" for note in results.notes)]
        print(*lines, f"{args.save} holds a measurement of {named(role)}.", sep="\n")
    if run.failure:
        complain(f"the server {run.failure}.")
    elif not args.json:
        print("With one of each of the three roles, run: ascend-spec qualify --from FILE FILE FILE")
    return CANNOT_RUN if run.failure else 0


def _check(args: argparse.Namespace) -> None:
    check_plot(args.plot)
    others = [url for url in (args.stock_url, args.no_speculation_url) if url]
    measuring = ("command", "url", "stock_url", "no_speculation_url", "save", "role", "minutes")
    for name in (*measuring, "prompts", "num_prompts", "seed", "concurrency", *SAMPLING_FLAGS):
        if args.saved and getattr(args, name) not in (None, []):
            given = "a command" if name == "command" else f"--{name.replace('_', '-')}"
            raise ToolError(f"{given} has no effect with --from, which measures nothing.")
    if not (args.command or args.url or args.saved):
        raise ToolError("give a `vllm serve` command, its script, --url or --from. See --help.")
    is_alone = args.url and args.save and not others
    if (args.url or others) and not (is_alone or (args.url and len(others) == 2)):
        raise ToolError(
            "a verdict needs three servers. Give --url, --stock-url and --no-speculation-url, or "
            "measure one at a time with --url and --save."
        )
    if args.role and not is_alone:
        raise ToolError("--role is for one deployment, with --url and --save.")
    if args.plot and is_alone:
        raise ToolError("--plot needs all three measurements. Give it with --from.")
    if args.save and (args.save.exists() or not os.access(args.save.parent, os.W_OK)):
        raise ToolError(f"--save takes a new file, in a folder that can be written to: {args.save}")


def _running(args: argparse.Namespace) -> dict[Role, Client]:
    if args.stock_url or not args.url:
        urls = {PLAIN: args.no_speculation_url, STOCK: args.stock_url, PLUGIN: args.url}
        return {role: Client(url, args.timeout) for role, url in urls.items() if url}
    client = Client(args.url, args.timeout)
    shown, given = deployment_at(client).role, _ROLES.get(args.role)
    if shown and given and shown != given:
        raise ToolError(
            f"{client.address} shows the role of {named(shown)}, not of {named(given)}."
        )
    if not (role := shown or given):
        raise ToolError(
            f"it cannot tell whether {client.address} has the plugin, as it may have vLLM's Rust "
            "frontend, which does not show that. Add --role plugin or --role stock."
        )
    return {role: client}


def _command(args: argparse.Namespace) -> ServeCommand | None:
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
