"""Keeps a trial's verdicts for later starts, and shares its other outcomes within this start."""

import fcntl
import hashlib
import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import distributions
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch

from ascend_spec.build import build_id
from ascend_spec.options import KEY

_PACKAGES = ("torch", "triton", "vllm")  # With all whose names start so, such as torch_npu.

Stage = Literal["check", "direct launch", "lookup", "native", "host"]


class Outcome(TypedDict):
    failure: str | None
    value: Any
    # A pass or wrong tokens. Any other failure may be the machine's, at that moment.
    is_verdict: bool


Outcomes = dict[Stage, Outcome]


def file_for(backend: str, device: torch.device, settings: object) -> Path:
    """Returns a name that holds a hash of all that a verdict depends on. Like cards share it."""
    chip = torch.get_device_module(device).get_device_name(device) if device.type != "cpu" else ""
    installed = {(each.name or "", each.version) for each in distributions()}
    versions = sorted(pair for pair in installed if pair[0].startswith(_PACKAGES))
    cann = os.path.realpath(os.environ.get("ASCEND_HOME_PATH") or os.sep)
    digest = hashlib.sha256(repr((settings, chip, versions, cann, build_id())).encode())
    root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
    return root / KEY / f"trial-{backend}-{digest.hexdigest()[:16]}.json"


def once_a_machine(path: Path, complete: Callable[[Outcomes], Outcomes]) -> Outcomes:
    """Returns the verdicts in `path`, with the stages that `complete` adds to them.

    One process of a machine runs it. Those that wait for it read all its outcomes from the lock's
    file. That file is removed first, so a later start finds only the verdicts.
    """
    turn = path.with_suffix(f".{socket.gethostname()}.lock")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(turn.open("a+b", buffering=0))
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # Without a folder to write to, each does its own, all at once.
            return complete(_read(path))
        lock.seek(0)
        if shared := _parsed(lock.read()):
            return shared
        outcomes = complete(known := _read(path))
        # A stage builds on those before it, so it must be repeated if one of them is.
        verdicts = dict(takewhile(lambda item: item[1]["is_verdict"], outcomes.items()))
        if verdicts != known:
            _write_whole(path, verdicts)
        with suppress(OSError):
            turn.unlink(missing_ok=True)
            lock.write(json.dumps(outcomes).encode())
    return outcomes


def _read(path: Path) -> Outcomes:
    try:
        return _parsed(path.read_bytes())
    except OSError:
        return {}


def _parsed(stored: bytes) -> Outcomes:
    """Returns no outcomes for anything that this module has not written."""
    with suppress(ValueError):
        match outcomes := json.loads(stored):
            case {"check": _} if all(map(_is_an_outcome, outcomes.values())):
                return dict(outcomes)
    return {}


def _is_an_outcome(entry: object) -> bool:
    match entry:
        case {"failure": str() | None, "value": dict() | None, "is_verdict": bool()}:
            return True
    return False


def _write_whole(path: Path, verdicts: Outcomes) -> None:
    """Writes by a rename, as the machines that share a volume may read it at any time."""
    partial = path.with_suffix(f".{socket.gethostname()}.partial")
    with suppress(OSError):
        partial.write_text(json.dumps(verdicts, indent=1))
        partial.replace(path)
