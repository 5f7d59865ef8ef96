"""Marks every position after a prompt as a token, in an engine that takes prompt embeddings.

Under asynchronous scheduling the host marks fewer than a step with drafts reads, and the model gets
an earlier step's embeddings for the rest, also in requests that are plain text.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.attach.patching import Stock, Wrapper, override


class MarksGeneratedTokens(Wrapper):
    HOST = NPUModelRunner

    @override
    def _prepare_inputs(
        self, stock: Stock, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        batch = self.host.input_batch
        for req_id, num_rows in scheduler_output.num_scheduled_tokens.items():
            row = batch.req_id_to_index[req_id]
            start, prompt_len = batch.num_computed_tokens_cpu[row], batch.num_prompt_tokens[row]
            batch.is_token_ids[row, max(start, prompt_len) : start + num_rows] = True
            if start < prompt_len:  # The drafter reads ids here too, and would get a stranger's.
                batch.token_ids_cpu[row, start:prompt_len] *= batch.is_token_ids[
                    row, start:prompt_len
                ]
        return stock(scheduler_output, *args, **kwargs)
