"""Varies the draft length with the batch size, which this host cannot do itself."""

from functools import cached_property
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from ascend_spec.hosts.hooks import resolve_extension
from ascend_spec.hosts.plan import options_of
from ascend_spec.hosts.scheduler import FaultScheduler
from ascend_spec.schedule import DraftLenSchedule


class DraftLenScheduler(FaultScheduler):
    _draft_len: int | None = None

    @cached_property
    def _schedule(self) -> DraftLenSchedule | None:
        return options_of(self.vllm_config).draft_len_schedule

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        super()._update_after_schedule(scheduler_output)
        if self._schedule is None or not (scheduled := scheduler_output.num_scheduled_tokens):
            return
        # The runner drafts this many at the end of the step.
        scheduler_output.draft_len = self._draft_len = self._schedule.draft_len(len(scheduled))
        # Under asynchronous scheduling these are placeholders, in a list that requests share.
        for request in map(self.requests.get, scheduled):
            request.spec_token_ids = request.spec_token_ids[: self._draft_len]

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        if self._draft_len is not None:
            shortened = [own[: self._draft_len] for own in draft_token_ids.draft_token_ids]
            draft_token_ids = DraftTokenIds(draft_token_ids.req_ids, shortened)
        super().update_draft_token_ids(draft_token_ids)


def __getattr__(name: str) -> Any:
    return resolve_extension(name, DraftLenScheduler)
