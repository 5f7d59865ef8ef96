"""Chooses between the NPU and the emulator."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from ascend_spec import emulator
from ascend_spec.tools import ToolError

PROGRAM = (sys.executable, "-m", "ascend_spec.tools.cli")  # To run a subcommand in a new process.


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
