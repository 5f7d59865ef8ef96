"""Has a request join its batch afresh after a pause, and without the drafts from before it.

Under asynchronous scheduling the runner counts on a step being under way. After a pause it takes
the rejected drafts off a length that is already right, and no grammar's mask is made for them.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs


class RejoinsItsBatch(Wrapper):
    HOST = Scheduler

    def fits(self) -> bool:
        """Leaves out a pipeline, whose requests take turns, and so often have no step under way."""
        return bool(self.host.parallel_config.pipeline_parallel_size == 1)

    @override
    def schedule(self, stock: Stock, *args: Any, **kwargs: Any) -> SchedulerOutput:
        request: Request
        for request in self.host.running:
            if not (request.num_output_placeholders or request.is_prefill_chunk):
                set_existing_attrs(request, spec_token_ids=[])
                # The workers then get all of its tokens.
                self.host.prev_step_scheduled_req_ids.discard(request.request_id)
        return stock(*args, **kwargs)
