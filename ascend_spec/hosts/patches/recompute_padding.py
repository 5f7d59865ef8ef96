"""Gives the right tokens when a decode node with the recompute scheduler prefills a prompt itself.

That scheduler pads every new request with placeholder drafts, so that the step can run as a full
graph. Under asynchronous scheduling the runner takes a request with drafts to have one other token,
and so misreads a padded prompt. Here only the last token of a longer prompt is padded.
"""

from vllm.v1.request import Request
from vllm_ascend.core.recompute_scheduler import RecomputeScheduler

from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.scheduler.scheduler import SpecScheduler

_PLACEHOLDER = -1


class RecomputePadding(Wrapper):
    HOST = RecomputeScheduler

    @override
    def add_request(self, stock: Stock, request: Request) -> None:
        stock(request)
        self._pad_a_last_token_alone(request)

    @override
    def _update_waiting_for_remote_kv(self, stock: Stock, request: Request) -> None:
        stock(request)
        self._pad_a_last_token_alone(request)

    def _pad_a_last_token_alone(self, request: Request) -> None:
        if self.host.is_mtp_kv_consumer:
            scheduler: SpecScheduler = self.host
            controller = scheduler.draft_controller
            is_last = request.num_tokens - 1 == request.num_computed_tokens > 0
            fits = request.num_tokens + controller.num_spec_tokens <= self.host.max_model_len
            count = controller.choice.length if is_last and fits else 0
            set_existing_attrs(request, spec_token_ids=[_PLACEHOLDER] * count)
