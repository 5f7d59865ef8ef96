"""Keeps the runner's count of a request's tokens within the scheduler's.

Under asynchronous scheduling the count includes drafts that are then rejected. The host corrects it
by the length of a list that a neighbour's penalties shorten, and then dies at the context limit.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class FollowsTheSchedulersCount(WorkerWrapper):
    HOST = NPUModelRunner

    @override
    def _update_states(self, stock: Stock, scheduler_output: SchedulerOutput) -> Any:
        batch, cached = self.host.input_batch, scheduler_output.scheduled_cached_reqs
        for req_id, num_output_tokens in zip(cached.req_ids, cached.num_output_tokens, strict=True):
            if (row := batch.req_id_to_index.get(req_id)) is not None:
                num_tokens = batch.num_prompt_tokens[row] + num_output_tokens
                batch.num_tokens_no_spec[row] = min(batch.num_tokens_no_spec[row], num_tokens)
        return stock(scheduler_output)
