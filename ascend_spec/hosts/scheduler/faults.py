"""Ends a request that failed in validation or in the sampler, and no other."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.log import RateLimit, logger
from ascend_spec.hosts.messages import CAUSES, FrontendReport, report_in
from ascend_spec.hosts.scheduler.outbox import Outbox
from ascend_spec.hosts.scheduler.quarantine import Quarantine
from ascend_spec.ops.interface import Fault
from ascend_spec.options import KEY


class FaultHandler:
    def __init__(
        self, scheduler: Scheduler, quarantine: Quarantine, outbox: Outbox, on_nan: str
    ) -> None:
        self._scheduler, self._quarantine, self._outbox = scheduler, quarantine, outbox
        self._on_nan, self._log = on_nan, RateLimit(logger.error, per_minute=10)
        self._last_batch: list[str] = []

    def fail_reported(self, output: ModelRunnerOutput) -> None:
        """Ends the requests that the worker's report on this step names, and taints their KV."""
        drafted_for, self._last_batch = self._last_batch, output.req_ids
        if (report := report_in(output)) is None:
            return
        self._outbox.count_nan_drafts(len(report.nan_draft_rows))
        for row, request_id in enumerate(drafted_for):
            if row in report.nan_draft_rows:
                self._quarantine.taint(request_id)
        for request_id, fault in report.faults.items():
            if fault == Fault.NAN:
                self._quarantine.taint(request_id)
            request: Request | None = self._scheduler.requests.get(request_id)
            # A partial prefill emits nothing, and its logits mean nothing.
            emitted = output.sampled_token_ids[output.req_ids.index(request_id)]
            if emitted and request is not None and not request.is_finished():
                self._fail(request, fault, CAUSES[fault])

    def refuse(self, request: Request, cause: str) -> None:
        """Ends a request for its parameters."""
        self._fail(request, Fault.BAD_PARAMETER, cause)

    def _fail(self, request: Request, fault: Fault, cause: str) -> None:
        message = f"{KEY}: request {request.request_id} failed: {cause}"
        if fault == Fault.NAN and self._on_nan == "raise":
            raise FloatingPointError(f'{message}, and on_nan is "raise".')
        self._log(f"{message}.")
        self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        error = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=f"{KEY}: {cause}",
            events=request.take_events(),
            trace_headers=request.trace_headers,
            num_nans_in_logits=int(fault == Fault.NAN),
        )
        FrontendReport(fault=fault).post_in(error)
        self._outbox.add(request.client_index, error)
