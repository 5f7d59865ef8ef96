"""Under asynchronous scheduling, resetting the cache of running requests loses tokens.

The scheduler counts the output under way in tokens, and then discards that many steps. Here it
discards none: as after any other preemption, the request resumes once that output has arrived.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Mixin, only_where, override, write


@only_where(traits.CACHE_RESET_LOSES_TOKENS)
class ResetKeepsOutput(Mixin):
    HOST = "vllm.v1.core.sched.scheduler:Scheduler"
    _awaiting_output: tuple[Request, ...] = ()

    @override
    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        running = [*self.running]
        try:
            return super().reset_prefix_cache(*args, **kwargs)
        finally:
            request: Request
            for request in running:
                if count := request.async_tokens_to_discard:
                    write(request, num_output_placeholders=count, async_tokens_to_discard=0)
                    self._awaiting_output += (request,)

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._awaiting_output = tuple(filter(_has_output_under_way, self._awaiting_output))
        if not self._awaiting_output:
            return super().schedule(*args, **kwargs)
        limit = self.max_num_running_reqs
        write(self, max_num_running_reqs=len(self.running))
        try:
            return super().schedule(*args, **kwargs)
        finally:
            write(self, max_num_running_reqs=limit)


def _has_output_under_way(request: Request) -> bool:
    return request.num_output_placeholders > 0 and not request.is_finished()
