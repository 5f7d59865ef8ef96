"""Times and counts each contender on one workload."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from ascend_spec.bench.counting import count_work
from ascend_spec.bench.workloads import Workload
from ascend_spec.ops.interface import Backend

Call = Callable[[], object]

_TURNS, _SECONDS_PER_TURN = 3, 0.15


def contenders(work: Workload, backends: list[Backend], standalone: Any) -> dict[str, Call]:
    """`standalone` is the host adapter's module of that name, if there is a host."""
    calls: dict[str, Call] = {"floor": work.logits.amax}
    if work.logits[0].nbytes % 4 == 0:  # Not every device is quick at 16-bit arithmetic.
        calls["floor"] = work.logits.view(torch.float32).sum
    for backend in backends:
        calls[backend.name] = partial(
            backend.verify, work.logits, None, work.drafts, work.batch, work.q
        )
    if standalone is not None:
        inputs = (work.logits, work.drafts, work.params, work.batch.method, work.q)
        given = {"histories": work.histories} if work.histories else {}
        calls["host"] = standalone.host_sampler(*inputs, **given)
        for backend in backends:
            in_class = standalone.plugin_sampler(*inputs, backend, **given)
            calls[f"{backend.name} in the sampler class"] = in_class
            if work.histories:  # A back end alone would leave the penalties out.
                calls[backend.name] = in_class
    return calls


def milliseconds(calls: dict[str, Call], device: torch.device) -> dict[str, float]:
    """Medians. The contenders take turns, so that a busy machine slows them alike.

    A turn is a run of calls, since the first one pays for the memory that its predecessor freed.
    """
    synchronize = torch.get_device_module(device).synchronize
    for call in calls.values():
        call()
    synchronize()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * _TURNS:
        spent = 0.0
        while spent < _SECONDS_PER_TURN:
            start = time.perf_counter()
            call()
            synchronize()
            times[name].append(time.perf_counter() - start)
            spent += times[name][-1]
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}


def counts(calls: dict[str, Call]) -> dict[str, dict[str, int]]:
    return {name: asdict(count_work(call)) for name, call in calls.items()}
