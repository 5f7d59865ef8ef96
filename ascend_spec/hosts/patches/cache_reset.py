"""Keeps the tokens under way when the cache of running requests is reset.

Under asynchronous scheduling the host counts that output in tokens, and then discards that many
steps. Here it discards none: as after any preemption, the request resumes once the output arrives.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs


class ResetKeepsOutput(Wrapper):
    HOST = Scheduler
    _awaiting_output: tuple[Request, ...] = ()

    @override
    def reset_prefix_cache(self, stock: Stock, *args: Any, **kwargs: Any) -> bool:
        running = [*self.host.running]
        try:
            return stock(*args, **kwargs)
        finally:
            request: Request
            for request in running:
                if count := request.async_tokens_to_discard:
                    set_existing_attrs(
                        request, num_output_placeholders=count, async_tokens_to_discard=0
                    )
                    self._awaiting_output += (request,)

    @override
    def schedule(self, stock: Stock, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._awaiting_output = tuple(filter(_has_output_under_way, self._awaiting_output))
        if not self._awaiting_output:
            return stock(*args, **kwargs)
        limit = self.host.max_num_running_reqs
        set_existing_attrs(self.host, max_num_running_reqs=len(self.host.running))
        try:
            return stock(*args, **kwargs)
        finally:
            set_existing_attrs(self.host, max_num_running_reqs=limit)


def _has_output_under_way(request: Request) -> bool:
    return request.num_output_placeholders > 0 and not request.is_finished()
