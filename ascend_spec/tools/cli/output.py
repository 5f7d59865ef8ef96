"""Prints reports and complaints, and names the exit codes."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ascend_spec.build import VERSION
from ascend_spec.tools import ToolError
from ascend_spec.tools.text import printable

FAILED = 1
CANNOT_RUN = 2
UNDECIDED = 3
INTERRUPTED = 130


def check_plot(path: Path | None) -> None:
    """Raises if the plot cannot be made. It is called before the run, whose time would be lost."""
    if path and (path.suffix.lower() not in (".png", ".svg") or not path.parent.is_dir()):
        raise ToolError(f"--plot takes a .png or .svg file in a folder that exists: {path}")
    if path and find_spec("matplotlib") is None:
        raise ToolError("--plot needs matplotlib: pip install matplotlib")


def complain(message: str) -> None:
    print(f"ascend-spec: {printable(message)}", file=sys.stderr)


def print_report(report: dict[str, Any] | str) -> None:
    """Prints JSON or text, with the name of this build."""
    if isinstance(report, str):  # Scripts read its first and its last lines.
        first, *rest = report.split("\n\n", 1)
        print(first, f"Reported by ascend-spec {VERSION}.", *rest, sep="\n\n")
    else:
        print(json.dumps({**report, "build": VERSION}, indent=2, allow_nan=False))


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
