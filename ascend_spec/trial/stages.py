"""Tries a back end in a process of its own, within a limited time.

A fault on an NPU spoils its process for good, and a hang cannot be interrupted, so neither may
happen in a worker. `child.py` is what the other process runs.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, cast

import torch

from ascend_spec.options import ConfigError
from ascend_spec.trial.process_group import process_group
from ascend_spec.trial.results import Outcome, Outcomes, Stage, file_for, once_a_machine
from ascend_spec.trial.warmup import WarmupSpec

TIME_LIMIT = "ASCEND_SPEC_TRIAL_TIMEOUT"  # The variable for the seconds allowed without progress.
COMMAND = [sys.executable, "-m", "ascend_spec.trial.child"]
_DEFAULT_LIMIT_S = 120
# A whole trial's time, in units of that limit. Both fit in the 600 s that vLLM gives an engine.
_BUDGETS = {"triton": 2.5, "torch": 1}


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    vocab: int
    dtype: torch.dtype
    device: torch.device
    has_nan: bool = True  # Whether the device's arithmetic has NaN. If not, the check has none.
    warmup: WarmupSpec = field(default_factory=WarmupSpec)
    times_native: bool = False  # Whether torch's operators may take over jobs from the kernels.
    # The adapter's module that calls the host's sampler and ours, if they are to be timed.
    samplers: str | None = None


def outcomes_of(backend: str, spec: TrialSpec) -> tuple[Outcomes, Path]:
    """Returns each stage's outcome, and the file of its verdicts. They end at a failed check."""
    path = file_for(backend, spec.device, replace(spec, device=torch.device(spec.device.type)))
    return once_a_machine(path, partial(_with_missing_stages, backend, spec)), path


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


def _with_missing_stages(backend: str, spec: TrialSpec, known: Outcomes) -> Outcomes:
    stages: list[Stage] = ["check"]
    if backend == "triton":
        stages.append("direct launch")
    if spec.warmup.lookup == "optional":
        stages.append("lookup")
    if backend == "triton" and spec.times_native:
        stages.append("native")
    if spec.samplers:
        stages.append("host")
    start_limit = max(time_limit(), _DEFAULT_LIMIT_S)
    deadline = time.monotonic() + _BUDGETS[backend] * start_limit
    outcomes, process = dict(known), None
    with ExitStack() as stack:
        for stage in (stage for stage in stages if stage not in known):
            if outcomes and outcomes["check"]["failure"]:
                break
            try:
                process = process or stack.enter_context(
                    _started(backend, spec, start_limit, deadline)
                )
            except _NotStarted as error:
                return outcomes | {stage: _no_verdict(f"its trial could not start: {error}")}
            outcomes[stage] = process.ask((stage, outcomes), time_limit())
            if outcomes[stage]["failure"]:  # It may have spoilt the device for that process.
                stack.close()
                process = None
    return outcomes


def _no_verdict(failure: str) -> Outcome:
    return Outcome(failure=failure, value=None, is_verdict=False)


@dataclass
class _Process:
    _child: subprocess.Popen
    _pipe: Connection
    _log: IO[bytes]
    _deadline: float

    def ask(self, question: object, limit: float) -> Outcome:
        """Returns the answer. As a sign of progress, the process sends None or a new limit."""
        try:
            self._pipe.send(question)
            while (left := self._deadline - time.monotonic()) > 0:
                if self._pipe.poll(min(limit, left)):
                    if isinstance(message := self._pipe.recv(), dict):
                        return cast(Outcome, message)
                    limit = message or limit
                elif limit < left:
                    return _no_verdict(f"it made no progress in {limit:g} s; raise {TIME_LIMIT}")
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(10)
            self._log.seek(0)
            last_words = " ".join(self._log.read().decode(errors="replace").split())[-300:]
            ending = f"its process ended with code {self._child.returncode}"
            return _no_verdict(f"{ending}: {last_words}" if last_words else ending)
        return _no_verdict(f"it ran out of time; raise {TIME_LIMIT}")


@contextmanager
def _started(backend: str, spec: TrialSpec, limit: float, deadline: float) -> Iterator[_Process]:
    with ExitStack() as stack:
        try:
            pipe, theirs = map(stack.enter_context, Pipe())
            log = stack.enter_context(tempfile.TemporaryFile())
            words = [*COMMAND, spec.device.type, str(theirs.fileno())]
            child = stack.enter_context(process_group(words, log, pass_fds=[theirs.fileno()]))
        except OSError as error:
            raise _NotStarted(describe(error)) from error
        theirs.close()  # So that the pipe ends when the child does.
        process = _Process(child, pipe, log, deadline)
        if failure := process.ask((backend, spec), limit)["failure"]:
            raise _NotStarted(failure)
        yield process
