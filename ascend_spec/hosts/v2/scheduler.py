"""The extended scheduler, and the name that the config gives to it."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from ascend_spec.hosts.patching import override, resolve_extension, write
from ascend_spec.hosts.resuming import SeedKeepingScheduler
from ascend_spec.hosts.steering import SteeringScheduler
from ascend_spec.hosts.v2.door import V2Door


class SpecScheduler(SteeringScheduler, SeedKeepingScheduler):
    DOOR = V2Door

    def _fixed_length(self, batch_size: int) -> int:
        by_batch_size = self.dynamic_sd_lookup
        return int(by_batch_size[batch_size] if by_batch_size else self.num_spec_tokens)

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.num_scheduled_tokens:
            length = self._order_drafts(scheduler_output)
            if self._plan.auto_length:
                write(scheduler_output, num_spec_tokens_to_schedule=length)
        super()._update_after_schedule(scheduler_output)


def __getattr__(name: str) -> Any:
    return resolve_extension(name, SpecScheduler)
