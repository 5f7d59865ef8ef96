"""The `ascend-spec` command. Each subcommand imports torch and vLLM only once it runs."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ascend_spec.cli import acceptance, audit, bench, doctor, emulate
from ascend_spec.cli.common import CANNOT_RUN, INTERRUPTED, complain
from ascend_spec.options import ConfigError
from ascend_spec.tools import ToolError, one_line

EXAMPLES = """\
examples:
  ascend-spec acceptance --url http://127.0.0.1:8000
  ascend-spec audit
  ascend-spec bench
  ascend-spec doctor
  ascend-spec emulate vllm serve HuggingFaceTB/SmolLM2-135M-Instruct
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-spec",
        description="Tools for speculative decoding on vllm-ascend.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("ascend-spec"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (acceptance, audit, bench, doctor, emulate):
        command.add_parser(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A category may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = list(sys.argv[1:] if argv is None else argv)
    args, unknown = parser.parse_known_args(argv)
    if unknown and "engine_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.argv, args.engine_flags = argv, unknown
    try:
        return args.run(args)
    except (ToolError, ConfigError) as error:
        complain(one_line(error))
        return CANNOT_RUN
    except KeyboardInterrupt:
        complain("interrupted.")
        return INTERRUPTED
