"""What the scheduler tells the worker, and what comes back to it and on to the front end.

Between scheduler and worker, messages ride beside the host's fields, as its outputs are pickled.
The front end's wire format is fixed, so there a report is JSON in a header of one output.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from ascend_spec.hosts.patching import Mixin, extend, override, write
from ascend_spec.ops.interface import Fault, Method

CAUSES = {
    Fault.ALL_MASKED: "every token was masked, so none could be drawn",
    Fault.NAN: "the target model's logits held NaN",
    Fault.BAD_PARAMETER: "a sampling parameter was out of range",
}
_ORDERS, _HEADER = "ascend_spec_orders", "ascend-spec-report"


@dataclass(frozen=True)
class StepOrders:
    draft_len: int | None = None  # At the end of this step; None is the most.
    proposed_len: int | None = None  # This rank's wish, where ranks must share one length.
    sampled_drafts: bool = True  # Where that is ours to choose.
    rule: Method | None = None  # In the place of the configured one, while tuning.
    asks_for_setup: bool = False
    blocks_to_wipe: Sequence[int] = ()
    given_tokens: Mapping[str, int] = field(default_factory=dict)  # Not to be drawn; by request id.

    def given_tokens_by_index(self, batch: Sequence[str]) -> dict[int, int]:
        """`batch` may be one rank's share of the step."""
        given = self.given_tokens.items()
        return {
            batch.index(request_id): token for request_id, token in given if request_id in batch
        }


@dataclass(frozen=True)
class StepReport:
    faults: Mapping[str, Fault] = field(default_factory=dict)  # By request id.
    nan_drafts: int = 0
    agreed_len: int | None = None  # Where ranks must share one length.
    setup: Mapping[str, Any] | None = None  # What only the worker knows: `backend` and `samples`.
    status: Mapping[str, Any] | None = None  # For the front end's gauges, when it changes.


def orders_in(step: SchedulerOutput | None) -> StepOrders:
    return getattr(step, _ORDERS, StepOrders())


def add_orders(step: SchedulerOutput, **orders: Any) -> None:
    setattr(step, _ORDERS, replace(orders_in(step), **orders))


class PendingReport:
    """Make it before the host queues its copy of the tokens, whose wait then covers ours."""

    def __init__(self, faults: Tensor, nan_drafts: Tensor | None, news: StepReport) -> None:
        self._size, self._news = len(faults), news
        flags = faults if nan_drafts is None else torch.cat([faults, nan_drafts.to(faults.dtype)])
        self._flags = flags.to("cpu", non_blocking=True)

    def send_with(self, output: ModelRunnerOutput) -> Any:
        """`output` may also be the promise of one."""
        if isinstance(output, AsyncModelRunnerOutput):
            # Not a wrapper, because the host tests the class of a promise.
            promise: Any = output
            host_class: type = type(promise)
            write(promise, __class__=extend(host_class, _ReportingPromise))
            return promise.carrying(self)
        flags = self._flags.numpy()
        if not flags.any() and self._news == StepReport():
            return output
        faults, nan_drafts = flags[: self._size], int(flags[self._size :].sum())
        failed = {output.req_ids[row]: Fault(faults[row]) for row in faults.nonzero()[0]}
        return _ReportingOutput(output, replace(self._news, faults=failed, nan_drafts=nan_drafts))


class _ReportingPromise(Mixin):
    HOST = "vllm.v1.outputs:AsyncModelRunnerOutput"

    def carrying(self, report: PendingReport) -> "_ReportingPromise":
        self._pending_report = report
        return self

    @override
    def get_output(self) -> ModelRunnerOutput:
        return self._pending_report.send_with(super().get_output())


class _ReportingOutput(ModelRunnerOutput):
    """The host's class has slots on some releases, and so no room for a report."""

    def __init__(self, output: ModelRunnerOutput, report: StepReport) -> None:
        super().__init__(**{entry.name: getattr(output, entry.name) for entry in fields(output)})
        for name, value in getattr(output, "__dict__", {}).items():
            setattr(self, name, value)
        self.ascend_spec_report = report


def report_in(output: ModelRunnerOutput) -> StepReport | None:
    return getattr(output, "ascend_spec_report", None)


def post_to_front_end(carrier: EngineCoreOutput, report: StepReport) -> None:
    headers = {**(carrier.trace_headers or {}), _HEADER: json.dumps(asdict(report))}
    write(carrier, trace_headers=headers)


def take_at_front_end(carrier: EngineCoreOutput) -> StepReport | None:
    if not carrier.trace_headers or _HEADER not in carrier.trace_headers:
        return None
    headers = dict(carrier.trace_headers)
    posted = json.loads(headers.pop(_HEADER))
    write(carrier, trace_headers=headers or None)
    faults = {request_id: Fault(fault) for request_id, fault in posted["faults"].items()}
    return StepReport(**posted | {"faults": faults})
