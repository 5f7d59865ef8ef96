"""Fails a request alone if its grammar does not compile in the engine. The stock engine stops."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts.patching import Stock, Wrapper, override
from ascend_spec.hosts.scheduler.scheduler import SpecScheduler


class BrokenGrammarFailsAlone(Wrapper):
    HOST = Scheduler
    _uncompiled: tuple[tuple[Request, Exception], ...] = ()

    @override
    def _try_promote_blocked_waiting_request(self, stock: Stock, request: Request) -> bool:
        if request.status != RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            return stock(request)
        try:
            return stock(request)
        except Exception as error:  # Each grammar library fails in its own way.
            self._uncompiled += ((request, error),)
            return False

    @override
    def schedule(self, stock: Stock, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = stock(*args, **kwargs)
        uncompiled, self._uncompiled = self._uncompiled, ()
        for request, error in uncompiled:  # Only now, as the host was walking its queues.
            cause = f"structured_outputs failed to compile: {error}"
            scheduler: SpecScheduler = self.host
            scheduler.fault_handler.refuse(request, cause)
        return step
