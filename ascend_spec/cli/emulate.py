"""`ascend-spec emulate`: run a command on the emulated device."""

import argparse
import os
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

from ascend_spec import emulator

EXAMPLES = """\
examples:
  ascend-spec emulate vllm serve HuggingFaceTB/SmolLM2-135M-Instruct
  ascend-spec emulate python my_script.py
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "emulate",
        help="run a command with a CPU stand-in for the NPU",
        description="Run a command, and its children, with a CPU stand-in for the NPU.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        print(f"ascend-spec emulate: name a command to run.\n{EXAMPLES}", end="", file=sys.stderr)
        return 2
    return become_emulated(command)


def become_emulated(command: Sequence[str]) -> int:
    """Replace this process, so that signals and the exit code are the command's own."""
    variables = emulator.environment()
    # `vllm` and `python` then mean this installation's, also when it is not activated.
    variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    print(emulator.NOTICE, file=sys.stderr, flush=True)
    try:
        os.execvpe(command[0], list(command), variables)
    except OSError as error:
        print(f"ascend-spec emulate: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
