"""The `ascend-spec` command. Each subcommand imports torch and vLLM only once it runs."""

import argparse
from collections.abc import Sequence

from ascend_spec.cli import emulate


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ascend-spec")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    emulate.add_parser(commands)
    args = parser.parse_args(argv)
    return args.run(args)
