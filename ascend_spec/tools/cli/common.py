"""Holds what the subcommands share: exit codes, argument types, output and the choice of device."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from ascend_spec import emulator
from ascend_spec.build import VERSION
from ascend_spec.tools import ToolError
from ascend_spec.tools.text import printable

FAILED = 1
CANNOT_RUN = 2
INTERRUPTED = 130
PROGRAM = (sys.executable, "-m", "ascend_spec.tools.cli")  # To run a subcommand in a new process.

Number = TypeVar("Number", int, float)


def add_command(commands: Any, name: str, summary: str, examples: str) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def number(kind: type[Number], low: float, high: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        limit = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} {limit}, got {text!r}")

    return parse


def listed(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(item.strip()) for item in text.split(",")]


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    except RecursionError as error:
        raise argparse.ArgumentTypeError("the JSON is nested too deeply") from error
    raise argparse.ArgumentTypeError("expected a JSON object")


def check_plot(path: Path | None) -> None:
    """Raises if the plot cannot be made. It is called before the run, whose time would be lost."""
    if path and (path.suffix.lower() not in (".png", ".svg") or not path.parent.is_dir()):
        raise ToolError(f"--plot takes a .png or .svg file in a folder that exists: {path}")
    if path and find_spec("matplotlib") is None:
        raise ToolError("--plot needs matplotlib: pip install matplotlib")


def complain(message: str) -> None:
    print(f"ascend-spec: {printable(message)}", file=sys.stderr)


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps({**report, "build": VERSION}, indent=2, allow_nan=False))


def print_text(report: str) -> None:
    print(f"ascend-spec {VERSION}\n\n{report}")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirects stdout to stderr: vLLM and its children log to stdout, which is for the report."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def has_host() -> bool:
    return all(find_spec(name) for name in ("vllm", "vllm_ascend"))


def has_npu() -> bool:
    return any(Path("/dev").glob("davinci[0-9]*")) and find_spec("torch_npu") is not None


def missing_device() -> str | None:
    """Returns a message if torch_npu is installed but there is no device, and otherwise None.

    Where torch_npu is installed a device is meant, and the emulator would hide its absence.
    """
    if emulator.is_active() or has_npu() or find_spec("torch_npu") is None:
        return None
    return (
        "torch_npu is installed, but there is no /dev/davinci* device. Mount the NPUs into this "
        "container, or run the command under `ascend-spec emulate`."
    )


def use_npu_or_emulator(args: argparse.Namespace) -> None:
    """Returns only in a process that has a device; otherwise it starts again, emulated."""
    if not has_host():
        raise ToolError("this needs vLLM and vllm-ascend. Without an NPU, run scripts/setup.sh.")
    if problem := missing_device():
        raise ToolError(problem)
    if not (has_npu() or emulator.is_active()):
        emulator.execute([*PROGRAM, *args.argv])
