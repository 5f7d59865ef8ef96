"""Takes a request out of the batch if it comes with all its tokens, for `resume_after_pause`."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class LeavesTheBatchFirst(WorkerWrapper):
    HOST = NPUModelRunner

    @override
    def _update_states(self, stock: Stock, scheduler_output: SchedulerOutput) -> Any:
        batch = self.host.input_batch
        for request_id in scheduler_output.scheduled_cached_reqs.all_token_ids:
            batch.remove_request(request_id)
            (batch.prev_req_id_to_index or {}).pop(request_id, None)
        return stock(scheduler_output)
