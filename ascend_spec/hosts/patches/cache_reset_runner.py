"""Lets a request resume afresh after a cache reset. It is the worker's half of `cache_reset`.

After a step with no tokens, the host's runner would take a resumed request for one that decodes.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class ResumesAfresh(WorkerWrapper):
    HOST = NPUModelRunner

    @override
    def _update_states(self, stock: Stock, scheduler_output: SchedulerOutput) -> Any:
        if last_batch := self.host.input_batch.prev_req_id_to_index:
            for request_id in scheduler_output.scheduled_cached_reqs.resumed_req_ids:
                last_batch.pop(request_id, None)
        return stock(scheduler_output)
