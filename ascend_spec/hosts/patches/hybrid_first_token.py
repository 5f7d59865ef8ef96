"""Takes the placeholder drafts off a hybrid model's prompt of one token.

The host pads it to the length of a step with drafts, and lets the padding into its state.
"""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs


class UnpadsFirstTokens(Wrapper):
    HOST = Scheduler

    @override
    def _update_after_schedule(self, stock: Stock, scheduler_output: SchedulerOutput) -> None:
        step, drafts = scheduler_output, scheduler_output.scheduled_spec_decode_tokens
        for req_id in [name for name in drafts if not self.host.requests[name].num_computed_tokens]:
            padding = len(drafts.pop(req_id))
            step.num_scheduled_tokens[req_id] -= padding
            total = step.total_num_scheduled_tokens - padding
            set_existing_attrs(step, total_num_scheduled_tokens=total)
        stock(step)
