"""A grammar that passes the front end, and then fails to compile, stops the engine."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import only_where, override
from ascend_spec.hosts.scheduler import FaultScheduler


@only_where(traits.BROKEN_GRAMMAR_STOPS_THE_ENGINE)
class BrokenGrammarFailsAlone(FaultScheduler):
    _uncompiled: tuple[tuple[Request, Exception], ...] = ()

    @override
    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        if request.status != RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            return super()._try_promote_blocked_waiting_request(request)
        try:
            return super()._try_promote_blocked_waiting_request(request)
        except Exception as error:  # Each grammar library fails in its own way.
            self._uncompiled += ((request, error),)
            return False

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        uncompiled, self._uncompiled = self._uncompiled, ()
        for request, error in uncompiled:  # Only now, as the host was walking its queues.
            self._turn_away(request, f"structured_outputs failed to compile: {error}")
        return step
