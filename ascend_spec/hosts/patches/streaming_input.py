"""Runs a request with streaming input one token at a time, as without speculation.

Its next piece continues from its KV cache and its recurrent state. Accepted drafts, or a step that
was scheduled ahead, leave those past the end of the reply, and a state cannot be taken back.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.scheduler.scheduler import SpecScheduler


class OneTokenAtATime(Wrapper):
    HOST = Scheduler
    _sessions: tuple[Request, ...] = ()

    @override
    def add_request(self, stock: Stock, request: Request) -> None:
        stock(request)
        if request.resumable and self.host.requests.get(request.request_id) is request:
            self._sessions += (request,)

    @override
    def schedule(self, stock: Stock, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if not self._sessions:
            return stock(*args, **kwargs)
        self._sessions = tuple(session for session in self._sessions if not session.is_finished())
        session: Request
        for session in self._sessions:
            set_existing_attrs(session, spec_token_ids=[])
            if session.status == RequestStatus.WAITING:
                self._admit(session)
        # Every scheduler skips a request whose step under way will reach its `max_tokens`.
        limits = {each: each.max_tokens for each in self._sessions if each.num_output_placeholders}
        for session in limits:
            set_existing_attrs(session, max_tokens=0)
        try:
            return stock(*args, **kwargs)
        finally:
            for session, max_tokens in limits.items():
                set_existing_attrs(session, max_tokens=max_tokens)

    @override
    def _update_request_as_session(self, stock: Stock, session: Request, update: Any) -> Any:
        """Keeps all but the last token. The host would keep none of a preempted request's."""
        if not traits.V1_RUNNER.holds():
            return stock(session, update)
        computed, kept = session.num_computed_tokens, session.num_tokens - 1
        # The prefix cache would serve the block of the dropped token under its old hash.
        del session.block_hashes[kept // self.host.kv_cache_manager.block_pool.hash_block_size :]
        set_existing_attrs(session, num_computed_tokens=kept)
        stock(session, update)
        set_existing_attrs(session, num_computed_tokens=min(computed, kept))
        return None

    def _admit(self, session: Request) -> None:
        """Checks a request whose next piece has come. Later hosts do that themselves."""
        if traits.V1_RUNNER.holds():
            host = self.host
            if session.num_tokens >= host.max_model_len:
                cause = f"its input has outgrown max_model_len, {host.max_model_len} tokens"
                scheduler: SpecScheduler = self.host
                scheduler.fault_handler.refuse(session, cause)
            elif session not in host.waiting and session not in host.skipped_waiting:
                # The host loses a request that was preempted during its piece's last step.
                host.waiting.add_request(session)
