"""Ends a request that the sampler failed, and no other."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.faults import CAUSES, PER_NAN_DRAFT
from ascend_spec.hosts.hooks import resolve_extension
from ascend_spec.hosts.log import RateLimit, logger
from ascend_spec.hosts.plan import Mixin, options_of
from ascend_spec.ops.interface import Fault
from ascend_spec.options import KEY


class FaultScheduler(Mixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._blocks_to_wipe: list[int] = []
        self._unreported_nan_drafts = 0
        self._log_failure = RateLimit(logger.error, per_minute=10)
        self._log_nan_drafts = RateLimit(logger.warning, per_minute=1)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if self._blocks_to_wipe:  # This is the first step that could reuse them.
            output.blocks_to_wipe, self._blocks_to_wipe = self._blocks_to_wipe, []
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        # The host skips a finished request, so its filler token never reaches the client.
        errors = self._act_on_faults(model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._unreported_nan_drafts:
            self._report_nan_drafts(outputs)
        for client, error in errors:
            outputs.setdefault(client, EngineCoreOutputs()).outputs.append(error)
        return outputs

    def _act_on_faults(self, step: ModelRunnerOutput) -> list[tuple[int, EngineCoreOutput]]:
        flagged = {name: own for name, own in (step.num_nans_in_logits or {}).items() if own}
        step.num_nans_in_logits, errors = None, []
        for request_id, status in flagged.items():
            nan_drafts, fault = divmod(status, PER_NAN_DRAFT)
            self._unreported_nan_drafts += nan_drafts
            request = self.requests.get(request_id)
            # A partial prefill emits nothing, and its logits mean nothing.
            emitted = step.sampled_token_ids[step.req_ids.index(request_id)]
            if fault and emitted and request is not None and not request.is_finished():
                errors.append((request.client_index, self._fail(request, Fault(fault))))
        return errors

    def _fail(self, request: Request, fault: Fault) -> EngineCoreOutput:
        message = f"{KEY}: request {request.request_id} failed: {CAUSES[fault]}"
        if fault == Fault.NAN and options_of(self.vllm_config).on_nan == "raise":
            raise FloatingPointError(f'{message}, and on_nan is "raise".')
        self._log_failure(f"{message}.")
        if fault == Fault.NAN:
            self._quarantine_blocks(request)
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        return EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=f"{KEY}: {CAUSES[fault]}",
            events=request.take_events(),
            trace_headers=request.trace_headers,
            num_nans_in_logits=int(fault == Fault.NAN),
        )

    def _quarantine_blocks(self, request: Request) -> None:
        """Attention reads whole blocks, and a mask does not stop NaN."""
        groups = self.kv_cache_manager.get_blocks(request.request_id).blocks
        blocks = [block for group in groups for block in group if not block.is_null]
        self.kv_cache_manager.evict_blocks({block.block_id for block in blocks})
        self._blocks_to_wipe += [block.block_id for block in blocks if block.ref_cnt == 1]

    def _report_nan_drafts(self, outputs: dict[int, EngineCoreOutputs]) -> None:
        """To the front end's counter, as a negative count, which the host passes over."""
        carrier = next((own for client in outputs.values() for own in client.outputs), None)
        if carrier is not None:
            count, self._unreported_nan_drafts = self._unreported_nan_drafts, 0
            carrier.num_nans_in_logits = -count
            self._log_nan_drafts(f"{KEY}: {count} drafts held NaN. Output is exact, but slower.")


def __getattr__(name: str) -> Any:
    return resolve_extension(name, FaultScheduler)
