"""Marks every position after a prompt as a token, in an engine that takes prompt embeddings.

Under asynchronous scheduling the host marks fewer than a step with drafts reads, and the model gets
an earlier step's embeddings for the rest, also in requests that are plain text. The host also
asks for the last token id of a prompt that a step leaves unfinished, and dies if there is none.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_input_batch import CachedRequestState
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Mixin, Stock, inject_mixin, override
from ascend_spec.hosts.worker.state import WorkerWrapper


class MarksGeneratedTokens(WorkerWrapper):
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
                prompt = row, slice(start, prompt_len)
                batch.token_ids_cpu[prompt] *= batch.is_token_ids[prompt]
            state = self.host.requests[req_id]
            if state.prompt_token_ids is None and not isinstance(state, _PromptOfZeros):
                inject_mixin(state, _PromptOfZeros)
        return stock(scheduler_output, *args, **kwargs)


class _PromptOfZeros(Mixin):
    HOST = CachedRequestState

    @override
    def get_token_id(self, idx: int) -> int:
        return 0 if idx < self.num_prompt_tokens else super().get_token_id(idx)
