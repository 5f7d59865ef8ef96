"""Implements the `ascend-spec` command. A subcommand imports torch and vLLM only once it runs."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from ascend_spec.build import VERSION
from ascend_spec.options import ConfigError
from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.cli import acceptance, audit, bench, doctor, emulate, qualify, tune
from ascend_spec.tools.cli.output import CANNOT_RUN, INTERRUPTED, complain
from ascend_spec.tools.launch.serve_words import find_serve
from ascend_spec.tools.secrecy import flag_name

EXAMPLES = """\
examples:
  ascend-spec qualify vllm serve MODEL --speculative-config JSON
  ascend-spec acceptance --url http://127.0.0.1:8000
  ascend-spec tune --prompts question.jsonl vllm serve MODEL --speculative-config JSON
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
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (qualify, acceptance, tune, audit, bench, doctor, emulate):
        command.add_parser(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A category may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = list(sys.argv[1:] if argv is None else argv)
    # `tune` shares flags with vLLM, so it must not see those of a whole command.
    place = (find_serve(argv) or [None])[0] if argv[:1] == ["tune"] else None
    args, unknown = parser.parse_known_args(argv[:place])
    unknown += argv[place:] if place else []
    if unknown and "engine_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(map(flag_name, unknown))}")
    args.argv, args.engine_flags = argv, unknown
    # A job runner stops a command with SIGTERM, which must keep finished work as Ctrl-C does.
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code: int = args.run(args)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        complain("interrupted.")
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        complain("the output was closed before its end.")
    except (ToolError, ConfigError) as error:
        complain(one_line(error))
    except MemoryError:
        complain("ran out of memory.")
    except Exception as error:  # A traceback would exit with 1, which is a verdict.
        if os.environ.get("VLLM_LOGGING_LEVEL") == "DEBUG":
            raise
        cause = f"{type(error).__name__}: {one_line(error)}"
        complain(f"{cause}. VLLM_LOGGING_LEVEL=DEBUG shows where.")
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
    return CANNOT_RUN
