"""Extends the host's EAGLE, EAGLE3, MTP and draft-model speculators."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode

from ascend_spec.hosts.draft_sampler import DraftSampler
from ascend_spec.hosts.faults import NanDrafts
from ascend_spec.hosts.plan import Mixin


class SpecSpeculator(Mixin):
    draft_sampler: DraftSampler | None = None
    nan_drafts: NanDrafts
    _capturing = False

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        eager = self.speculative_config.enforce_eager
        super().init_cudagraph_manager(CUDAGraphMode.NONE if eager else cudagraph_mode)

    def capture(self) -> None:
        if self.draft_sampler is not None:
            self.draft_sampler.idle()
        self._capturing = True
        try:
            super().capture()
        finally:
            self._capturing = False

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.draft_sampler is not None and kwargs.get("dummy_run"):
            self.draft_sampler.idle()
        return super().propose(*args, **kwargs)

    def sample_draft(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.nan_drafts.watch(hidden_states)
        if self.draft_sampler is None:
            return super().sample_draft(hidden_states, *args, **kwargs)
        logits = self.compute_draft_logits(hidden_states, 0)
        return self.draft_sampler.sample(logits, self.current_draft_step, self._capturing)
