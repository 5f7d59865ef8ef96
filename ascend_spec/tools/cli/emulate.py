"""Defines `ascend-spec emulate`, which runs a command on the emulated device."""

import argparse
from typing import Any

from ascend_spec import emulator
from ascend_spec.tools import ToolError
from ascend_spec.tools.cli.arguments import add_command
from ascend_spec.tools.cli.output import complain

EXAMPLES = """\
examples:
  ascend-spec emulate vllm serve HuggingFaceTB/SmolLM2-135M-Instruct
  ascend-spec emulate python my_script.py
"""


def add_parser(commands: Any) -> None:
    summary = "run a command, and its children, with a CPU stand-in for the NPU"
    parser = add_command(commands, "emulate", summary, EXAMPLES, has_report=False)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ToolError("name a command to run, as in `ascend-spec emulate vllm serve MODEL`.")
    try:
        emulator.execute(command)
    except OSError as error:
        complain(f"cannot run {command[0]}: {error.strerror}.")
        return 127 if isinstance(error, FileNotFoundError) else 126
