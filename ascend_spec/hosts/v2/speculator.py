"""Extends the host's EAGLE, EAGLE3, MTP and draft-model speculators."""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode

from ascend_spec.hosts.draft_sampler import DraftSampler
from ascend_spec.hosts.faults import NanDrafts
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.plan import Mixin


class SpecSpeculator(Mixin):
    draft_sampler: DraftSampler | None = None
    nan_drafts: NanDrafts
    _capturing = False

    @property
    def _uses_graphs(self) -> bool:
        # The host's own capture of a draft model raises, so such a server could not start.
        return not (self.speculative_config.enforce_eager or self.method == "draft_model")

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        if (
            not (self._uses_graphs or self.speculative_config.enforce_eager)
            and cudagraph_mode != CUDAGraphMode.NONE
        ):
            logger.warning(
                "ascend_spec: this host cannot capture a draft model, so it has no graphs."
            )
        super().init_cudagraph_manager(cudagraph_mode if self._uses_graphs else CUDAGraphMode.NONE)

    def capture(self) -> None:
        if not self._uses_graphs:
            return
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
