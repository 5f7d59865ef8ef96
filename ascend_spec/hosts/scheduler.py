"""Ends a request that the sampler failed, and no other."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.faults import CAUSES
from ascend_spec.hosts.hooks import resolve_extension
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.plan import Mixin, options_of
from ascend_spec.ops.interface import Fault
from ascend_spec.options import KEY


class FaultScheduler(Mixin):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        # The host skips a finished request, so its filler token never reaches the client.
        errors = [
            (request.client_index, self._fail(request, Fault(fault)))
            for request_id, fault in (model_runner_output.num_nans_in_logits or {}).items()
            if (request := self.requests.get(request_id)) and not request.is_finished()
        ]
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client, error in errors:
            outputs.setdefault(client, EngineCoreOutputs()).outputs.append(error)
        return outputs

    def _fail(self, request: Request, fault: Fault) -> EngineCoreOutput:
        message = f"{KEY}: request {request.request_id} failed: {CAUSES[fault]}"
        if fault == Fault.NAN and options_of(self.vllm_config).on_nan == "raise":
            raise FloatingPointError(f'{message}, and on_nan is "raise".')
        logger.error("%s.", message)
        groups = self.kv_cache_manager.get_block_ids(request.request_id)
        self.kv_cache_manager.evict_blocks({block for group in groups for block in group})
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


def __getattr__(name: str) -> Any:
    return resolve_extension(name, FaultScheduler)
