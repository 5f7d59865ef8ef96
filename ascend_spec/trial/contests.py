"""Times a back end at start-up: against torch's own operators, and against the host's sampler."""

import itertools
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module

import torch

from ascend_spec.ops.interface import Backend
from ascend_spec.ops.native import TIMED_ROWS, Job
from ascend_spec.trial.stages import TrialSpec
from ascend_spec.trial.warmup import Call
from ascend_spec.trial.workloads import CASES, Workload, make_workload

_CASE_OF: dict[Job, str] = {"argmax": "greedy", "small top-k": "top-k+top-p", "deep cut": "top-p"}
_HOST_CASES = ("greedy", "temperature", "top-k+top-p")
_DRAFTS, _DISTINCT_ROWS, _TURNS = 3, 32, 7
_SURELY = 0.9  # A winner's second worst time is below this share of the loser's best.
NATIVE_LIMIT_S = 10
_BUDGET_S = 0.6 * NATIVE_LIMIT_S  # The rest is for a call that is under way.


def native_wins(
    make: Callable[..., Backend],
    spec: TrialSpec,
    checks: Mapping[str, Call],
    limit_to: Callable[[float], None],
) -> dict[Job, list[int]]:
    """Returns, for each job, the numbers of rows at which torch's operators are surely faster.

    A job's operators must first give the kernels' tokens. What the time does not reach stays with
    the kernels.
    """
    kernels, native = make(native={}), make(native=dict.fromkeys(_CASE_OF, TIMED_ROWS))
    expected = {job: checks[job](kernels) for job in _CASE_OF}  # A new process loads them now.
    limit_to(NATIVE_LIMIT_S)
    deadline, wins = time.monotonic() + _BUDGET_S, dict[Job, list[int]]()
    jobs = [job for job in _CASE_OF if checks[job](native).equal(expected[job])]
    for rows, job in itertools.product(TIMED_ROWS, jobs):
        work = _workload(_CASE_OF[job], rows, spec)
        calls = [_verifying(work, backend, spec) for backend in (kernels, native)]
        if (times := _times(calls, spec.device, deadline)) is None:
            break
        if times[1][-2] < _SURELY * times[0][0]:
            wins.setdefault(job, []).append(rows)
    return wins


def time_ratios(
    backend: Backend, spec: TrialSpec, progress: Callable[[], None]
) -> dict[str, dict[str, float]]:
    """Returns a step's median time over that of the host's sampler, by case and batch size."""
    samplers = import_module(str(spec.samplers))
    ratios: dict[str, dict[str, float]] = {}
    spent = 0.0
    for rows, case in itertools.product(TIMED_ROWS, _HOST_CASES):
        work = _workload(case, rows, spec)
        calls = [samplers.plugin_sampler(work, backend), samplers.host_sampler(work)]
        for call in calls:  # The host compiles its own kernels now, which is not counted.
            progress()
            call()
        start = time.monotonic()
        if (times := _times(calls, spec.device, start + _BUDGET_S - spent)) is None:
            break
        spent += time.monotonic() - start
        ours, hosts = (each[_TURNS // 2] for each in times)
        ratios.setdefault(case, {})[str(len(work.drafts))] = round(ours / hosts, 3)
    return ratios


def _workload(case: str, rows: int, spec: TrialSpec) -> Workload:
    shape = rows // (_DRAFTS + 1), _DRAFTS, spec.vocab
    return make_workload(CASES[case], *shape, spec.dtype, spec.device, _DISTINCT_ROWS)


def _verifying(work: Workload, backend: Backend, spec: TrialSpec) -> Callable[[], object]:
    args = work.logits, None, work.drafts, work.request_batch().at(work.batch.positions), None
    return partial(backend.verify, *args, token_dtype=spec.warmup.token_dtype, repeatable=False)


def _times(
    calls: list[Callable[[], object]], device: torch.device, deadline: float
) -> list[list[float]] | None:
    """Returns each call's times, rising, or None once it is past the deadline. They take turns."""
    synchronize = torch.get_device_module(device).synchronize
    times: list[list[float]] = [[] for _ in calls]
    synchronize()
    for call, its_times in [*zip(calls, times, strict=True)] * (_TURNS + 1):
        if (start := time.monotonic()) > deadline:
            return None
        call()
        synchronize()
        its_times.append(time.monotonic() - start)
    return [sorted(each[1:]) for each in times]  # The first call allocates.
