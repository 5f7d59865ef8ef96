"""Varies the draft length with the batch size, which this host cannot do itself."""

from pkgutil import resolve_name
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from ascend_spec.hosts.channel import add_orders
from ascend_spec.hosts.mends.broken_grammar import BrokenGrammarFailsAlone
from ascend_spec.hosts.mends.cache_reset import ResetKeepsOutput
from ascend_spec.hosts.mends.recompute_padding import RecomputePadding
from ascend_spec.hosts.patching import override, resolve_extension, write
from ascend_spec.hosts.resuming import SeedKeepingScheduler
from ascend_spec.hosts.scheduler import FaultScheduler
from ascend_spec.hosts.v1.door import V1Door


class DraftLenScheduler(FaultScheduler):
    _draft_len: int | None = None

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        super()._update_after_schedule(scheduler_output)
        scheduled = scheduler_output.num_scheduled_tokens
        if self._plan.schedule is None or not scheduled:
            return
        self._draft_len = self._plan.schedule.draft_len(len(scheduled))
        add_orders(scheduler_output, draft_len=self._draft_len)
        # Under asynchronous scheduling these are placeholders, in a list that requests share.
        request: Request
        for request in map(self.requests.get, scheduled):
            write(request, spec_token_ids=request.spec_token_ids[: self._draft_len])

    @override
    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        if self._draft_len is not None:
            shortened = [drafts[: self._draft_len] for drafts in draft_token_ids.draft_token_ids]
            draft_token_ids = DraftTokenIds(draft_token_ids.req_ids, shortened)
        super().update_draft_token_ids(draft_token_ids)


class SpecScheduler(
    DraftLenScheduler, BrokenGrammarFailsAlone, SeedKeepingScheduler, ResetKeepsOutput
):
    DOOR = V1Door


class MendedRecomputeScheduler(RecomputePadding, SpecScheduler):
    pass


def __getattr__(name: str) -> Any:
    extended = resolve_extension(name, SpecScheduler)
    if issubclass(extended, resolve_name(RecomputePadding.HOST)):
        return resolve_extension(name, MendedRecomputeScheduler)
    return extended
