"""Varies the draft length from step to step, without giving up full graphs."""

from pkgutil import resolve_name
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from ascend_spec.hosts import traits
from ascend_spec.hosts.mends.broken_grammar import BrokenGrammarFailsAlone
from ascend_spec.hosts.mends.cache_reset import ResetKeepsOutput
from ascend_spec.hosts.mends.recompute_padding import RecomputePadding
from ascend_spec.hosts.patching import only_where, override, resolve_extension, write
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
        if not (scheduled := scheduler_output.num_scheduled_tokens):
            return
        length = self._order_drafts(scheduler_output)
        if length < self.num_spec_tokens and self._plan.lengths:
            # Under asynchronous scheduling these are placeholders, in a list that requests share.
            request: Request
            for request in map(self.requests.get, scheduled):
                write(request, spec_token_ids=request.spec_token_ids[:length])

    @override
    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        if (length := self._choice.length) < self.num_spec_tokens and self._plan.lengths:
            shortened = [drafts[:length] for drafts in draft_token_ids.draft_token_ids]
            draft_token_ids = DraftTokenIds(draft_token_ids.req_ids, shortened)
        super().update_draft_token_ids(draft_token_ids)


@only_where(traits.HAS_LENGTH_BY_BATCH_SIZE)
class WatchesTheHostsLength(DraftLenScheduler):
    """The host runs its own option. The policy only needs to know each step's length."""

    def _fixed_length(self, batch_size: int) -> int:
        by_batch_size = self.dynamic_sd_lookup
        return by_batch_size[batch_size] if by_batch_size else super()._fixed_length(batch_size)


@only_where(traits.PADS_NEW_REQUESTS)
class PadsToTheStepsLength(DraftLenScheduler):
    """The host pads a request that joins with one token to the longest draft."""

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._longest = self.num_spec_tokens
        if self._plan.lengths:
            write(self, num_spec_tokens=self._choice.length)
        try:
            return super().schedule(*args, **kwargs)
        finally:
            write(self, num_spec_tokens=self._longest)

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if self._plan.lengths:  # The padding is done, and the rest is about the next step.
            write(self, num_spec_tokens=self._longest)
            write(scheduler_output, num_spec_tokens_to_schedule=self._longest)
        super()._update_after_schedule(scheduler_output)


class SpecScheduler(
    WatchesTheHostsLength,
    PadsToTheStepsLength,
    BrokenGrammarFailsAlone,
    SeedKeepingScheduler,
    ResetKeepsOutput,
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
