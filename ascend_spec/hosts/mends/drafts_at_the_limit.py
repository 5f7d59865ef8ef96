"""While one request is within K tokens of the context limit, the whole batch gets no drafts.

The drafter's cache then has a gap for every request, and a neighbour changes a seeded text. A
drafter that goes token by token clamps its positions, so it needs no such care.
"""

from typing import Any

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import only_where, override
from ascend_spec.hosts.runner import BaseSpecRunner


@only_where(traits.SKIPS_DRAFTS_AT_THE_LIMIT)
class DraftsAtTheLimit(BaseSpecRunner):
    @override
    def _input_fits_in_drafter(self, common_attn_metadata: Any) -> bool:
        clamps = self._proposer is not None and not self._proposer.parallel_drafting
        if (
            clamps
            and self.speculative_config.draft_model_config.max_model_len >= self.max_model_len
        ):
            return common_attn_metadata is not None
        return super()._input_fits_in_drafter(common_attn_metadata)
