"""Lets the next piece of a streaming input start afresh, as the worker's half of `streaming_input`.

The host's runner would take it for a request that decodes, and give it its dropped token.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class PieceStartsAfresh(WorkerWrapper):
    HOST = NPUModelRunner

    @override
    def _update_states(self, stock: Stock, scheduler_output: SchedulerOutput) -> Any:
        for request in scheduler_output.scheduled_new_reqs:
            (self.host.input_batch.prev_req_id_to_index or {}).pop(request.req_id, None)
            if not request.num_computed_tokens:  # After a preemption it has other blocks.
                self.host.mamba_state_idx.pop(request.req_id, None)
        return stock(scheduler_output)
