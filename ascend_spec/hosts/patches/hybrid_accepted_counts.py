"""Keeps a hybrid model's counts of accepted tokens with their requests when the batch changes.

Under asynchronous scheduling the host moves the counts with the rows, and then maps them to the
new rows once more. A request then continues from the state of a token that was rejected.
"""

from typing import Any

from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class CountsMoveOnce(WorkerWrapper):
    HOST = NPUModelRunner

    def fits(self) -> bool:
        return bool(self.host.use_async_scheduling)

    @override
    def _update_states(self, stock: Stock, scheduler_output: Any) -> Any:
        batch = self.host.input_batch
        self.host.num_accepted_tokens_event.synchronize()  # The host waits for it a moment later.
        in_last_order = batch.num_accepted_tokens_cpu.copy()
        result = stock(scheduler_output)
        if batch.prev_req_id_to_index:
            batch.num_accepted_tokens_cpu[:] = in_last_order
        return result
