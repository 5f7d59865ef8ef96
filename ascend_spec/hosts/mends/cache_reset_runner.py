"""The worker's half of `cache_reset`. The engine core must not import a runner."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Mixin, only_where, override


@only_where(traits.CACHE_RESET_LOSES_TOKENS)
class ResumesAfresh(Mixin):
    """After a step with no tokens, the runner would take a resumed request for one that decodes."""

    HOST = "vllm_ascend.worker.model_runner_v1:NPUModelRunner"

    @override
    def _update_states(self, scheduler_output: SchedulerOutput) -> Any:
        if last_batch := self.input_batch.prev_req_id_to_index:
            for request_id in scheduler_output.scheduled_cached_reqs.resumed_req_ids:
                last_batch.pop(request_id, None)
        return super()._update_states(scheduler_output)
