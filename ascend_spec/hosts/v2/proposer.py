"""Samples the drafts of the host's EAGLE, EAGLE3, MTP and draft-model speculators.

It is a wrapper and no mixin, because the host chooses some fast paths by a speculator's exact type.
"""

from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

from ascend_spec.hosts.attach.patching import Stock, Wrapper, override
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.worker.state import SpecState


class SpecProposer(Wrapper):
    HOST = AutoRegressiveSpeculator
    plugin: SpecState

    def __init__(self, speculator: AutoRegressiveSpeculator, state: SpecState) -> None:
        super().__init__(speculator, state)
        self._eager, self._capturing = speculator.speculative_config.enforce_eager, False
        # The host's capture of a draft model raises, so such a server could not start.
        self._uses_graphs = not (self._eager or speculator.method == "draft_model")

    @override
    def init_cudagraph_manager(self, stock: Stock, cudagraph_mode: CUDAGraphMode) -> None:
        if not (self._uses_graphs or self._eager) and cudagraph_mode != CUDAGraphMode.NONE:
            logger.warning("ascend_spec: this host cannot capture a draft model.")
        stock(cudagraph_mode if self._uses_graphs else CUDAGraphMode.NONE)

    @override
    def capture(self, stock: Stock) -> None:
        if not self._uses_graphs:
            return
        if self.plugin.draft_sampler is not None:
            self.plugin.draft_sampler.idle()
        self._capturing = True
        try:
            stock()
        finally:
            self._capturing = False

    @override
    def propose(self, stock: Stock, *args: Any, dummy_run: bool = False, **kwargs: Any) -> Tensor:
        if self.plugin.draft_sampler is not None and dummy_run:
            self.plugin.draft_sampler.idle()
        return stock(*args, dummy_run=dummy_run, **kwargs)

    @override
    def sample_draft(
        self, stock: Stock, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        self.plugin.reporter.nan_drafts.watch(hidden_states)
        sampler = self.plugin.draft_sampler
        if sampler is None or sampler.is_argmax(self._capturing):
            return stock(hidden_states, *args, **kwargs)
        logits = self.host.compute_draft_logits(hidden_states, 0)
        return sampler.sample(logits, self.host.current_draft_step, self._capturing)
