"""Runs `draft_len_schedule` in a scheduler that expects the longest draft at each step."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.scheduler.draft_controller import DraftController


class DraftTrimmer(Wrapper):
    """Cuts each request's drafts to the length that the controller chose."""

    HOST = Scheduler

    def __init__(self, host: Any, controller: DraftController) -> None:
        super().__init__(host)
        self._controller = controller

    @override
    def schedule(self, stock: Stock, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if traits.PADS_NEW_REQUESTS.holds():  # A request that joins with one token gets this many.
            set_existing_attrs(self.host, num_spec_tokens=self._controller.choice.length)
        try:
            return stock(*args, **kwargs)
        finally:
            set_existing_attrs(self.host, num_spec_tokens=self._controller.num_spec_tokens)

    @override
    def _update_after_schedule(self, stock: Stock, scheduler_output: SchedulerOutput) -> None:
        num_spec_tokens = self._controller.num_spec_tokens
        if traits.PADS_NEW_REQUESTS.holds():  # The padding is done. The rest is for the next step.
            set_existing_attrs(self.host, num_spec_tokens=num_spec_tokens)
            set_existing_attrs(scheduler_output, num_spec_tokens_to_schedule=num_spec_tokens)
        stock(scheduler_output)
        if (length := self._controller.choice.length) < num_spec_tokens:
            # Under asynchronous scheduling these are placeholders, in a list that requests share.
            request: Request
            for request in map(self.host.requests.get, scheduler_output.num_scheduled_tokens):
                set_existing_attrs(request, spec_token_ids=request.spec_token_ids[:length])

    @override
    def update_draft_token_ids(self, stock: Stock, draft_token_ids: DraftTokenIds) -> None:
        trimmed = [ids[: self._controller.choice.length] for ids in draft_token_ids.draft_token_ids]
        stock(DraftTokenIds(draft_token_ids.req_ids, trimmed))
