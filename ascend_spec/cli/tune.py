"""Defines `ascend-spec tune`, which finds the fastest K, kind of draft and rule for the traffic."""

import argparse
import os
from contextlib import closing
from pathlib import Path
from typing import Any

from ascend_spec import emulator
from ascend_spec.cli.common import (
    add_command,
    check_plot,
    json_object,
    listed,
    number,
    print_json,
    stdout_to_stderr,
    use_npu_or_emulator,
)
from ascend_spec.cli.traffic import add_traffic_flags, engine_flags_of, prompts_of
from ascend_spec.tools import ToolError
from ascend_spec.tune import render
from ascend_spec.tune.advice import advise
from ascend_spec.tune.results import Results
from ascend_spec.tune.trials import Trials

EXAMPLES = """\
Other flags go to vLLM. num_speculative_tokens is the largest K that is tried.

examples:
  ascend-spec tune --model MODEL --prompts question.jsonl --concurrency 1,8,32 --plot tune.png \\
      --speculative-config '{"method": "mtp", "num_speculative_tokens": 5}' --tensor-parallel-size 8
"""
_TEMPERATURE = 1.0


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "tune", "find the fastest way to draft", EXAMPLES)
    parser.set_defaults(run=run, engine_flags=[])
    add = parser.add_argument
    add("--model", required=True)
    add("--speculative-config", type=json_object, required=True, metavar="JSON")
    add("--additional-config", type=json_object, default={}, metavar="JSON")
    add_traffic_flags(add, _TEMPERATURE)
    sizes = listed(number(int, 1))
    add("--concurrency", type=sizes, default=[1, 8], metavar="N,N", help="default: 1,8")
    add("--seconds", type=number(float, 1), default=480, help="to measure for; default: 480")
    add("--json", action="store_true", help="print only JSON on stdout")
    add("--plot", type=Path, metavar="FILE", help="a .png or .svg file")


def run(args: argparse.Namespace) -> int:
    check_plot(args.plot)
    use_npu_or_emulator(args)
    results = Results()
    prompts, settings = prompts_of(args, _TEMPERATURE, results.notes.append)
    results.settings, results.emulated = {"model": args.model, **settings}, emulator.is_active()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # It gives orders to the scheduler.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    sizes = sorted(set(args.concurrency))
    try:
        with stdout_to_stderr():
            from ascend_spec.acceptance.engine import parse_flags
            from ascend_spec.tune.engine import TunableEngine

            given = parse_flags(engine_flags_of(args))
            given.speculative_config = args.speculative_config
            given.additional_config = args.additional_config
            with closing(TunableEngine(given, results, settings["temperature"] != 0)) as engine:
                if sizes[-1] > engine.most_requests:
                    raise ToolError(f"--concurrency {sizes[-1]} needs as large a --max-num-seqs.")
                Trials(engine, prompts, results).run(sizes, args.seconds)
                results.settings["plugin"] = engine.snapshot().settings.get("plugin", "on")
    finally:
        if results.complete or any(map(results.ranked, results.turns)):
            advice = advise(results, args.speculative_config, args.additional_config)
            shown = render.to_json if args.json else render.render
            (print_json if args.json else print)(shown(results, advice))
    if args.plot:
        render.save_plot(results, args.plot)
    return 0
