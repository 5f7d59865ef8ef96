"""Defines `ascend-spec tune`, which finds the fastest K, lookup, kind of draft and rule."""

import argparse
import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ascend_spec import emulator
from ascend_spec.options import OFF_SWITCH
from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.cli.arguments import add_command, json_object, listed, number
from ascend_spec.tools.cli.device import PROGRAM, use_npu_or_emulator
from ascend_spec.tools.cli.output import (
    FAILED,
    check_plot,
    complain,
    print_report,
    stdout_to_stderr,
)
from ascend_spec.tools.cli.traffic import add_traffic_flags, prompts_of, seed_flags
from ascend_spec.tools.client import Client
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.secrecy import Secrets, flag_name, shown_model
from ascend_spec.tools.tune import render
from ascend_spec.tools.tune.advice import Advice, advise
from ascend_spec.tools.tune.deployment import LiveTuning
from ascend_spec.tools.tune.results import Results
from ascend_spec.tools.tune.trials import Trials

EXAMPLES = """\
It takes a whole command or its script, last. With --model, other flags go to vLLM.
num_speculative_tokens is the largest K that is tried.
Exit codes: 0; 1 if the time was too short to compare the settings; 2 if it could not run.

examples:
  ascend-spec tune --url $PROXY,$DECODE --concurrency 4,32,128    # its schedule is "auto"
  ascend-spec tune --prompts question.jsonl vllm serve MODEL -tp 8 --speculative-config ...
  ascend-spec tune --model MODEL --prompts question.jsonl --concurrency 1,8,32 --plot tune.png \\
      --speculative-config '{"method": "mtp", "num_speculative_tokens": 5}' --tensor-parallel-size 8
"""
_TEMPERATURE = 1.0


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "tune", "find the fastest way to draft", EXAMPLES)
    parser.set_defaults(run=run, engine_flags=[])
    add = parser.add_argument
    add("--url", help='a running "auto" deployment; for a proxy, PROXY_URL,DECODE_NODE_URL')
    add("--timeout", type=number(float, 0.001), default=300, metavar="S", help="default: 300")
    add("--model", help="in the place of a whole command")
    add("--speculative-config", type=json_object, metavar="JSON")
    add("--additional-config", type=json_object, default={}, metavar="JSON")
    add_traffic_flags(add, _TEMPERATURE)
    sizes = listed(number(int, 1))
    add("--concurrency", type=sizes, default=[1, 8], metavar="N,N", help="default: 1,8")
    add("--seconds", type=number(float, 1), default=480, help="to measure for; default: 480")
    add("--no-baseline", action="store_true", help="do not also load it without speculation")
    add("--plot", type=Path, metavar="FILE", help="a .png or .svg file")


def run(args: argparse.Namespace) -> int:
    check_plot(args.plot)
    if args.url:
        return _tune_a_deployment(args)
    command = _command_of(args)
    use_npu_or_emulator(args)
    command.enter_its_environment()
    with Secrets(command).hiding_errors():
        return _tune_an_engine(args, command)


def _tune_a_deployment(args: argparse.Namespace) -> int:
    if args.engine_flags:
        raise ToolError(
            f"--url takes no command and no flag of vLLM's: {flag_name(args.engine_flags[0])}"
        )
    client = Client(args.url, args.timeout, args.model)
    results = Results(emulated=emulator.METRIC in client.metrics())
    prompts, results.settings = prompts_of(args, _TEMPERATURE, complain)
    tuning = LiveTuning(client, prompts, results)
    try:
        tuning.run(sorted(set(args.concurrency)), args.seconds)
    finally:
        if results.complete or any(map(results.ranked, results.turns)):
            _present(
                args, results, tuning.advise(args.speculative_config or {}, args.additional_config)
            )
    return 0 if tuning.has_enough else FAILED


def _present(args: argparse.Namespace, results: Results, advice: Advice) -> None:
    print_report((render.to_json if args.json else render.render)(results, advice))
    if args.plot and any(map(results.ranked, results.turns)):
        render.save_plot(results, args.plot)


def _tune_an_engine(args: argparse.Namespace, command: ServeCommand) -> int:
    results = Results(notes=list(command.notes), emulated=emulator.is_active())
    prompts, settings = prompts_of(args, _TEMPERATURE, results.notes.append)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # It gives orders to the scheduler.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    sizes = sorted(set(args.concurrency))
    try:
        with stdout_to_stderr():
            from ascend_spec.tools.tune import engine as tunable

            given, command = tunable.one_replica(command, results.notes)
            results.settings = {"model": shown_model(given.model), **settings}
            if not args.no_baseline:  # First, while the device is free.
                flags = ["--model", given.model, *tunable.flags_without_speculation(command)]
                _time_without_speculation([*flags, "--no-enable-prefix-caching"], sizes, results)
            with closing(
                tunable.TunableEngine(given, results, settings["temperature"] != 0)
            ) as engine:
                if sizes[-1] > engine.most_requests:
                    raise ToolError(f"--concurrency {sizes[-1]} needs as large a --max-num-seqs.")
                Trials(engine, prompts, results).run(sizes, args.seconds)
                results.settings["plugin"] = engine.snapshot().settings.get("plugin", "on")
    finally:
        if results.complete or any(map(results.ranked, results.turns)):
            advice = advise(results, given.speculative_config, given.additional_config or {})
            _present(args, results, advice)
    if not results.has_a_table:
        complain(f"too little was measured. It needs about --seconds {results.seconds_needed:.0f}.")
    return 0 if results.has_a_table else FAILED


def _command_of(args: argparse.Namespace) -> ServeCommand:
    configs = {"speculative": args.speculative_config, "additional": args.additional_config}
    flags = [w for name, c in configs.items() if c for w in (f"--{name}-config", json.dumps(c))]
    if args.model:
        return ServeCommand({}, [args.model, *seed_flags(args), *args.engine_flags, *flags])
    if flags or not args.engine_flags:
        raise ToolError(
            "give a whole `vllm serve` command, --url, or --model and --speculative-config."
        )
    return ServeCommand.parse(args.engine_flags)


def _time_without_speculation(flags: Sequence[str], sizes: Sequence[int], results: Results) -> None:
    """Has `ascend-spec acceptance` time a token, in a process of its own."""
    command = [*PROGRAM, "acceptance", "--json", *flags]
    # Without drafts a step's time does not depend on the text, so few tokens will do.
    command += ["--time-at", ",".join(map(str, sizes)), "--max-tokens", "32"]
    done = subprocess.run(
        command, env={**os.environ, OFF_SWITCH: "0"}, stdout=subprocess.PIPE, check=False
    )
    if done.returncode:
        results.notes.append("The engine did not run without speculation; the lines above say why.")
        return
    timings = Report.from_json(json.loads(done.stdout)).timings
    results.without_speculation = {
        timing.batch_size: timing.seconds_per_token for timing in timings
    }
