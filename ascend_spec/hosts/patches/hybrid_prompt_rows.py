"""Keeps a hybrid model from mistaking K + 1 tokens of a prompt for drafts, or the reverse.

The host goes by the number of rows. It gives such a chunk of a prompt the state of a step with
drafts, and it lets the placeholders that pad a prompt's last token into the state.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.v1.recurrent_states import delta_groups
from ascend_spec.hosts.worker.state import WorkerWrapper

_FOLD = "_fold_spec_sized_prefill_chunks_into_spec"  # Some releases have it.


class TellsPromptsFromDrafts(WorkerWrapper):
    HOST = NPUModelRunner
    _has_a_chunk = False

    def attach(self) -> None:
        super().attach()
        for builder in (b for group in delta_groups(self.host) for b in group.metadata_builders):
            setattr(builder, _FOLD, lambda metadata, has_drafts, accepted: (has_drafts, accepted))

    @override
    def _prepare_inputs(
        self, stock: Stock, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        result, batch = stock(scheduler_output, *args, **kwargs), self.host.input_batch
        drafts = scheduler_output.scheduled_spec_decode_tokens
        self._has_a_chunk = False
        for req_id, num_rows in scheduler_output.num_scheduled_tokens.items():
            row, num_drafts = batch.req_id_to_index[req_id], len(drafts.get(req_id, ()))
            if num_rows > 1 + num_drafts:
                self._has_a_chunk = True
            elif num_drafts:
                self.host.num_decode_draft_tokens.np[row] = num_drafts
        return result

    @override
    def _determine_batch_execution_and_padding(
        self, stock: Stock, *args: Any, force_uniform_decode: bool | None = None, **kwargs: Any
    ) -> Any:
        if force_uniform_decode is None and self._has_a_chunk:  # A decode graph would skip it.
            force_uniform_decode = False
        return stock(*args, force_uniform_decode=force_uniform_decode, **kwargs)
