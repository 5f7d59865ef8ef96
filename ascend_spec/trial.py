"""Tries a back end in a process of its own, and remembers the result for this build and device.

A fault on an NPU spoils its process for good, and a hang cannot be interrupted, so neither may
happen in a worker. `bench/trial.py` is what the other process runs.
"""

import fcntl
import hashlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch

from ascend_spec import ops
from ascend_spec.options import KEY, ConfigError
from ascend_spec.warmup import WarmupSpec

TIME_LIMIT = "ASCEND_SPEC_TRIAL_TIMEOUT"  # The variable for the seconds allowed without progress.
COMMAND = [sys.executable, "-m", "ascend_spec.bench.trial"]
NATIVE_LIMIT_S = 10
_DEFAULT_LIMIT_S = 120
_PACKAGES = ("torch", "triton", "vllm")  # With all whose names start so, such as torch_npu.

Stage = Literal["check", "direct launch", "native", "host"]


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    vocab: int
    dtype: torch.dtype
    device: torch.device
    has_nan: bool = True  # Whether the device's arithmetic has NaN. If not, the check has none.
    warmup: WarmupSpec = field(default_factory=WarmupSpec)
    times_native: bool = False  # Whether torch's operators may take over jobs from the kernels.
    times_host: bool = False


class Outcome(TypedDict):
    failure: str | None
    value: Any


Outcomes = dict[Stage, Outcome]


def outcomes_of(backend: str, spec: TrialSpec) -> tuple[Outcomes, Path]:
    """Returns each stage's outcome, and the file that keeps them. They end at a failed check."""
    root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
    path = root / KEY / f"trial-{backend}-{_build_key(spec)}.json"
    with _taking_turns(path):
        with suppress(OSError, ValueError):
            return json.loads(path.read_text()), path
        try:
            outcomes = _run_stages(backend, spec)
        except _NotStarted as error:  # That says nothing of the build, so it is not kept.
            return {"check": Outcome(failure=str(error), value=None)}, path
        with suppress(OSError):
            path.write_text(json.dumps(outcomes, indent=1))
    return outcomes, path


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def time_limit() -> float:
    given = os.environ.get(TIME_LIMIT) or str(_DEFAULT_LIMIT_S)
    with suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise ConfigError(f"{TIME_LIMIT} must be a number of seconds above 0, got {given!r}.")


class _NotStarted(Exception):
    pass


def _run_stages(backend: str, spec: TrialSpec) -> Outcomes:
    stages: list[Stage] = ["check"]
    if backend == "triton":
        stages += ["direct launch", "native"] if spec.times_native else ["direct launch"]
    if spec.times_host:
        stages.append("host")
    outcomes: Outcomes = {}
    process = None
    with ExitStack() as stack:
        for stage in stages:
            if process is None:
                process = stack.enter_context(_started(backend, spec))
            limit = NATIVE_LIMIT_S if stage == "native" else time_limit()
            outcomes[stage] = process.ask((stage, outcomes), limit)
            if outcomes["check"]["failure"]:
                break
            if outcomes[stage]["failure"]:  # It may have spoilt the device for that process.
                stack.close()
                process = None
    return outcomes


class _Process:
    def __init__(self, log: Any) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._log, self._child = (
                log,
                subprocess.Popen(
                    [*COMMAND, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # So that its compilers end with it.
                ),
            )

    def ask(self, question: object, limit: float) -> Outcome:
        """Returns the answer. The process sends None as a sign of progress."""
        try:
            self._pipe.send(question)
            while self._pipe.poll(limit):
                if (outcome := self._pipe.recv()) is not None:
                    return Outcome(failure=outcome["failure"], value=outcome["value"])
        except (EOFError, OSError):
            self.stop()
            self._log.seek(0)
            last_words = " ".join(self._log.read().decode(errors="replace").split())[-300:]
            ending = f"its process ended with code {self._child.returncode}"
            return Outcome(failure=f"{ending}: {last_words}" if last_words else ending, value=None)
        return Outcome(failure=f"it made no progress in {limit:g} s", value=None)

    def stop(self) -> None:
        # A process that is stuck in the device's driver may outlive even this signal.
        with self._pipe, suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if self._child.returncode is None:
                os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait(10)


@contextmanager
def _started(backend: str, spec: TrialSpec) -> Iterator[_Process]:
    limit = max(time_limit(), _DEFAULT_LIMIT_S)
    with ExitStack() as stack:
        try:
            process = _Process(stack.enter_context(tempfile.TemporaryFile()))
        except OSError as error:
            raise _NotStarted(f"its trial could not start: {describe(error)}") from error
        stack.callback(process.stop)
        if failure := process.ask((backend, spec), limit)["failure"]:
            raise _NotStarted(f"its trial could not start: {failure}")
        yield process


@contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """Lets one rank of a machine do the trial, while the others wait for its result."""
    with ExitStack() as stack:
        with suppress(OSError):  # Without a folder to write to, each does its own.
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield


def _build_key(spec: TrialSpec) -> str:
    """Returns a hash of all that a trial's result depends on. Like cards share it."""
    device, module = spec.device, torch.get_device_module(spec.device)
    chip = module.get_device_name(device) if device.type != "cpu" else ""
    installed = {(each.name or "", each.version) for each in distributions()}
    versions = sorted(pair for pair in installed if pair[0].startswith(_PACKAGES))
    cann = os.path.realpath(os.environ.get("ASCEND_HOME_PATH") or os.sep)
    build = replace(spec, device=torch.device(device.type)), chip, versions, cann
    digest = hashlib.sha256(repr(build).encode())
    for folder in Path(__file__).parent, Path(ops.__file__).parent:
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
