"""The recompute scheduler gives wrong tokens when a decode node prefills a prompt itself.

It pads every new request with placeholder drafts, so that the step can run as a full graph. Under
asynchronous scheduling the runner takes a request with drafts to have one other token, and so
misreads a padded prompt.
"""

from vllm.v1.request import Request

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Mixin, only_where, override, write

_PLACEHOLDER = -1


@only_where(traits.RECOMPUTE_PADS_PROMPTS)
class RecomputePadding(Mixin):
    HOST = "vllm_ascend.core.recompute_scheduler:RecomputeScheduler"

    def current_draft_len(self) -> int:
        raise NotImplementedError

    @override
    def add_request(self, request: Request) -> None:
        super().add_request(request)
        self._pad_a_last_token_alone(request)

    @override
    def _update_waiting_for_remote_kv(self, request: Request) -> None:
        super()._update_waiting_for_remote_kv(request)
        self._pad_a_last_token_alone(request)

    def _pad_a_last_token_alone(self, request: Request) -> None:
        if self.is_mtp_kv_consumer:
            is_last = request.num_tokens - request.num_computed_tokens == 1
            fits = request.num_tokens + self.num_spec_tokens <= self.max_model_len
            count = self.current_draft_len() if is_last and fits else 0
            write(request, spec_token_ids=[_PLACEHOLDER] * count)
