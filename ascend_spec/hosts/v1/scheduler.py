"""Varies the draft length from step to step, which this host cannot do itself."""

from pkgutil import resolve_name
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from ascend_spec.hosts.mends.broken_grammar import BrokenGrammarFailsAlone
from ascend_spec.hosts.mends.cache_reset import ResetKeepsOutput
from ascend_spec.hosts.mends.recompute_padding import RecomputePadding
from ascend_spec.hosts.patching import override, resolve_extension, write
from ascend_spec.hosts.resuming import SeedKeepingScheduler
from ascend_spec.hosts.steering import SteeringScheduler
from ascend_spec.hosts.v1.door import V1Door


class DraftLenScheduler(SteeringScheduler):
    def _fixed_length(self, batch_size: int) -> int:
        schedule = self._plan.schedule
        return schedule.draft_len(batch_size) if schedule else self.num_spec_tokens

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        super()._update_after_schedule(scheduler_output)
        scheduled = scheduler_output.num_scheduled_tokens
        if scheduled and (length := self._order_drafts(scheduler_output)) < self.num_spec_tokens:
            # Under asynchronous scheduling these are placeholders, in a list that requests share.
            request: Request
            for request in map(self.requests.get, scheduled):
                write(request, spec_token_ids=request.spec_token_ids[:length])

    @override
    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        if (length := self._choice.length) < self.num_spec_tokens:
            shortened = [drafts[:length] for drafts in draft_token_ids.draft_token_ids]
            draft_token_ids = DraftTokenIds(draft_token_ids.req_ids, shortened)
        super().update_draft_token_ids(draft_token_ids)


class SpecScheduler(
    DraftLenScheduler, BrokenGrammarFailsAlone, SeedKeepingScheduler, ResetKeepsOutput
):
    DOOR = V1Door


class MendedRecomputeScheduler(RecomputePadding, SpecScheduler):
    def current_draft_len(self) -> int:
        return self._choice.length


def __getattr__(name: str) -> Any:
    extended = resolve_extension(name, SpecScheduler)
    if issubclass(extended, resolve_name(RecomputePadding.HOST)):
        return resolve_extension(name, MendedRecomputeScheduler)
    return extended
