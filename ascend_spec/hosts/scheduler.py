"""Ends a request that the door or the sampler failed, and no other."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.channel import CAUSES, StepReport, post_to_front_end, report_in
from ascend_spec.hosts.door import Door
from ascend_spec.hosts.host_check import check_state
from ascend_spec.hosts.kv_wipe import Quarantine
from ascend_spec.hosts.log import RateLimit, logger
from ascend_spec.hosts.patching import Mixin, override
from ascend_spec.hosts.plan import Plan
from ascend_spec.ops.interface import Fault
from ascend_spec.options import KEY


class FaultScheduler(Mixin):
    HOST = "vllm.v1.core.sched.scheduler:Scheduler"
    DOOR: type[Door] = Door

    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plan: Plan = Plan.of(self.vllm_config)
        check_state(self)
        self._quarantine = Quarantine(self.kv_cache_manager.block_pool)
        check_state(self._quarantine)
        self._door = self.DOOR(self.vllm_config)
        self._errors: list[tuple[int, EngineCoreOutput]] = []  # With each one's client.
        self._unreported_nan_drafts = 0
        self._unreported_status: dict[str, Any] | None = None
        self._log_failure = RateLimit(logger.error, per_minute=10)
        self._log_nan_drafts = RateLimit(logger.warning, per_minute=1)

    @override
    def add_request(self, request: Request) -> None:
        """vLLM's Rust front end has no plugins, so the door stands here too."""
        super().add_request(request)
        if request.sampling_params is not None and self.requests.get(request.request_id) is request:
            try:
                self._door.admit(request)
            except VLLMValidationError as refusal:
                self._turn_away(request, refusal.args[0].removesuffix("."))

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        self._quarantine.order_wipe(output)
        return output

    @override
    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self._quarantine.release_all()  # The host refuses while any block is taken.
        return super().reset_prefix_cache(*args, **kwargs)

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self._quarantine.release_wiped_by(scheduler_output)
        if report := report_in(model_runner_output):
            self._unreported_nan_drafts += report.nan_drafts
            # The host skips a finished request, so its filler token never reaches the client.
            self._fail_requests(report, model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._unreported_nan_drafts or self._unreported_status:
            self._tell_the_front_end(outputs)
        for client, error in self._errors:
            outputs.setdefault(client, EngineCoreOutputs()).outputs.append(error)
        self._errors.clear()
        return outputs

    def _fail_requests(self, report: StepReport, step: ModelRunnerOutput) -> None:
        for request_id, fault in report.faults.items():
            request: Request | None = self.requests.get(request_id)
            # A partial prefill emits nothing, and its logits mean nothing.
            emitted = step.sampled_token_ids[step.req_ids.index(request_id)]
            if emitted and request is not None and not request.is_finished():
                self._fail(request, fault, CAUSES[fault])

    def _turn_away(self, request: Request, cause: str) -> None:
        self._fail(request, Fault.BAD_PARAMETER, cause)

    def _fail(self, request: Request, fault: Fault, cause: str) -> None:
        message = f"{KEY}: request {request.request_id} failed: {cause}"
        if fault == Fault.NAN and self._plan.on_nan == "raise":
            raise FloatingPointError(f'{message}, and on_nan is "raise".')
        self._log_failure(f"{message}.")
        if fault == Fault.NAN:
            self._quarantine.take(self.kv_cache_manager.get_blocks(request.request_id).blocks)
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        error = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=f"{KEY}: {cause}",
            events=request.take_events(),
            trace_headers=request.trace_headers,
            num_nans_in_logits=int(fault == Fault.NAN),
        )
        post_to_front_end(error, StepReport(faults={request.request_id: fault}))
        self._errors.append((request.client_index, error))

    def _tell_the_front_end(self, outputs: dict[int, EngineCoreOutputs]) -> None:
        """The news waits for an output that can carry it."""
        carrier = next((output for client in outputs.values() for output in client.outputs), None)
        if carrier is None:
            return
        count, status = self._unreported_nan_drafts, self._unreported_status
        self._unreported_nan_drafts, self._unreported_status = 0, None
        post_to_front_end(carrier, StepReport(nan_drafts=count, status=status))
        if count:
            self._log_nan_drafts(f"{KEY}: {count} drafts held NaN. Output is exact, but slower.")
