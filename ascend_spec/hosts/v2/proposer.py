"""Wraps the host's EAGLE, EAGLE3, MTP and draft-model speculators.

It is no subclass, because the host chooses some fast paths by a speculator's exact type.
"""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.mends.stale_draft_kv_v2 import OwnDraftKv
from ascend_spec.hosts.patching import Stock, override, wrap
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.faults import NanDrafts


class SpecProposer:
    HOST = "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator"

    def __init__(self, speculator: Any, nan_drafts: NanDrafts) -> None:
        self._speculator, self._nan_drafts = speculator, nan_drafts
        self._draft_sampler: DraftSampler | None = None
        self._eager, self._capturing = speculator.speculative_config.enforce_eager, False
        # The host's capture of a draft model raises, so such a server could not start.
        self._uses_graphs = not (self._eager or speculator.method == "draft_model")
        wrap(speculator, self)
        self.draft_kv = OwnDraftKv(speculator, self._drafts_shape_a_seeded_text)

    def sample_drafts_with(self, draft_sampler: DraftSampler) -> None:
        self._draft_sampler = draft_sampler

    def _drafts_shape_a_seeded_text(self) -> bool:
        return self._draft_sampler is not None and self._draft_sampler.shapes_a_seeded_text

    @override
    def init_cudagraph_manager(self, stock: Stock, cudagraph_mode: CUDAGraphMode) -> None:
        if not (self._uses_graphs or self._eager) and cudagraph_mode != CUDAGraphMode.NONE:
            logger.warning("ascend_spec: this host cannot capture a draft model.")
        stock(cudagraph_mode if self._uses_graphs else CUDAGraphMode.NONE)

    @override
    def capture(self, stock: Stock) -> None:
        if not self._uses_graphs:
            return
        if self._draft_sampler is not None:
            self._draft_sampler.idle()
        self._capturing = True
        try:
            stock()
        finally:
            self._capturing = False

    @override
    def propose(self, stock: Stock, *args: Any, dummy_run: bool = False, **kwargs: Any) -> Tensor:
        if self._draft_sampler is not None and dummy_run:
            self._draft_sampler.idle()
        return stock(*args, dummy_run=dummy_run, **kwargs)

    @override
    def sample_draft(
        self, stock: Stock, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._nan_drafts.watch(hidden_states)
        if self._draft_sampler is None or self._draft_sampler.is_argmax(self._capturing):
            return stock(hidden_states, *args, **kwargs)
        logits = self._speculator.compute_draft_logits(hidden_states, 0)
        step = self._speculator.current_draft_step
        return self._draft_sampler.sample(logits, step, self._capturing)
