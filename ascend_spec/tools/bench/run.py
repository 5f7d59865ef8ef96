"""Builds the contenders on one workload, and times them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_spec.ops.interface import Backend
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.layout import layout_of
from ascend_spec.step.verifier import Verifier
from ascend_spec.trial.workloads import Workload

Call = Callable[[], object]

IN_CLASS = " in the sampler class"
_TURNS, _SECONDS_PER_TURN = 3, 0.1


def contenders(
    work: Workload, needs_the_step: bool, backends: list[Backend], standalone: Any
) -> dict[str, Callable[[], Call]]:
    """Returns, for each contender, a function that makes its call.

    `standalone` is the adapter's module, if there is a host.
    """
    makers: dict[str, Callable[[], Call]] = {"floor": partial(_one_read, work.logits)}
    if standalone is not None:
        makers["host"] = partial(standalone.host_sampler, work)
    for backend in backends:
        makers[backend.name] = partial(_step if needs_the_step else _back_end, work, backend)
    for backend in backends if standalone is not None else ():
        makers[backend.name + IN_CLASS] = partial(standalone.plugin_sampler, work, backend)
    return makers


def _one_read(logits: Tensor) -> Call:
    # Not every device is quick at 16-bit arithmetic.
    return logits.view(torch.float32).sum if logits[0].nbytes % 4 == 0 else logits.amax


def _back_end(work: Workload, backend: Backend) -> Call:
    return partial(backend.verify, work.logits, None, work.drafts, work.batch, work.q)


def _step(work: Workload, backend: Backend) -> Call:
    """Returns a call that drafts and verifies one step without a host, and so without logprobs."""
    size, num_spec_tokens = work.drafts.shape
    logits = work.logits
    drafter = work.draft_sampler(backend)
    verifier = Verifier(backend, drafter)
    inputs = StepInputs(
        requests=work.request_batch(),
        layout=layout_of([num_spec_tokens + 1] * size, logits.device),
        logits=logits,
        drafts=work.drafts.clone(),
        positions=work.batch.positions,
        grammar=work.grammar(),
    )
    if drafter is not None:
        drafter.prepare(inputs.requests, inputs.positions)

    def step() -> object:
        work.draft(drafter, inputs.drafts)
        return verifier.run(inputs)

    return step


def milliseconds(calls: dict[str, Call], device: torch.device) -> dict[str, float]:
    """Returns each contender's best time: page faults and a busy machine only ever add time.

    They take turns, and a turn is a run of calls, since the first one pays for the memory that its
    predecessor freed.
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
    return {name: 1000 * min(seconds) for name, seconds in times.items()}
