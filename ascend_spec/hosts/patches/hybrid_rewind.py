"""Moves a hybrid model's state to where the host will look for it, ahead of a shorter step.

The host finds the state of the last accepted token only in the very next step, and only if that
has as many rows as were accepted. Else it reads an earlier state, or the kernel drops the batch.
"""

from collections.abc import Collection
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Stock, override
from ascend_spec.hosts.v1.recurrent_states import move_to_first_block
from ascend_spec.hosts.worker.state import WorkerWrapper
from ascend_spec.ops.torch_backend.forms import store
from ascend_spec.sampling.batch import upload


class RewindsStates(WorkerWrapper):
    HOST = NPUModelRunner
    _last_drafts: dict[str, list[int]] = {}  # noqa: RUF012
    _moved: Collection[str] = ()

    @override
    def _update_states(self, stock: Stock, scheduler_output: SchedulerOutput) -> Any:
        step, self._moved = scheduler_output, ()
        drafts = step.scheduled_spec_decode_tokens
        gone = {*step.finished_req_ids, *(step.preempted_req_ids or ())}
        gone |= step.scheduled_cached_reqs.resumed_req_ids
        shorter = {
            req_id: len(drafts.get(req_id, ()))
            for req_id, before in self._last_drafts.items()
            if len(drafts.get(req_id, ())) < len(before) and req_id not in gone
        }
        if shorter:
            self._rewind(shorter)
        self._last_drafts = dict(drafts)
        return stock(step)

    @override
    def _prepare_inputs(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Resets the counts on the device too, where the host has just put the sampler's."""
        result, rows = stock(*args, **kwargs), self.host.input_batch.req_id_to_index
        if moved := [rows[req_id] for req_id in self._moved if req_id in rows]:
            counts = self.host.num_accepted_tokens.gpu
            store(counts, upload(moved, counts.device), counts.new_ones(()))
        return result

    def _rewind(self, num_drafts: dict[str, int]) -> None:
        """Moves the states that these many drafts would not reach. The batch is the last step's."""
        runner, batch = self.host, self.host.input_batch
        runner.num_accepted_tokens_event.synchronize()  # The host waits for it a moment later.
        counts = batch.num_accepted_tokens_cpu
        if runner.use_async_scheduling and not traits.KEEPS_ACCEPTED_COUNTS_IN_THE_BATCH.holds():
            counts = runner.num_accepted_tokens.np
        offsets = {}
        for req_id, count in num_drafts.items():
            row = batch.req_id_to_index[req_id]
            if (offset := int(counts[row]) - 1) > count:
                offsets[req_id], counts[row] = offset, 1
        if offsets:
            move_to_first_block(runner, offsets)
        self._moved = offsets.keys()
