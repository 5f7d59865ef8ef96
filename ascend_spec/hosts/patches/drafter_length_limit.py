"""Gives a request no drafts past the speculative config's `max_model_len`.

The host ignores that limit or, from 0.27 to 0.30, stops drafting for the request's whole batch.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs


class NoDraftsPastTheLimit(Wrapper):
    HOST = Scheduler

    @override
    def schedule(self, stock: Stock, *args: Any, **kwargs: Any) -> SchedulerOutput:
        limit = self.host.vllm_config.speculative_config.max_model_len
        request: Request
        for request in self.host.running:
            room = max(limit - request.num_tokens - request.num_output_placeholders, 0)
            if room < len(request.spec_token_ids):
                set_existing_attrs(request, spec_token_ids=request.spec_token_ids[:room])
        return stock(*args, **kwargs)
