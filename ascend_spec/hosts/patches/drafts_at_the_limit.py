"""Keeps a batch drafting while one of its requests is within K tokens of the context limit.

The host skips the drafter then, which leaves a gap in its cache for every request, so a neighbour
changes a seeded text. A drafter that the plugin extends stays inside the limit, and can always run.
"""

from typing import Any

import torch
from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.state import WorkerWrapper


class DraftsAtTheLimit(WorkerWrapper):
    HOST = NPUModelRunner

    @override
    def _input_fits_in_drafter(self, stock: Stock, common_attn_metadata: Any) -> bool:
        speculative = self.host.speculative_config
        is_as_long = speculative.draft_model_config.max_model_len >= self.host.max_model_len
        # A limit in the speculative config is kept by `drafter_length_limit`, for each request.
        if self.state.plan.extends_drafter and (is_as_long or speculative.max_model_len):
            return common_attn_metadata is not None
        return stock(common_attn_metadata)

    @override
    def _skip_drafting(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        """Fills the slots that an asynchronous step has reserved for drafts. 0.29 dies without."""
        stock(*args, **kwargs)
        host = self.host
        if host.use_async_scheduling and isinstance(vars(host)["_draft_token_ids"], list):
            shape = host.input_batch.num_reqs, host.num_spec_tokens
            set_existing_attrs(
                host, _draft_token_ids=torch.zeros(shape, dtype=torch.int32, device=host.device)
            )
