"""Samples the drafts of the host's EAGLE, EAGLE3, MTP and draft-model speculators.

It is a wrapper and no mixin, because the host chooses some fast paths by a speculator's exact type.
"""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

from ascend_spec.hosts.attach.patching import Stock, Wrapper, override, write
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.worker.argmax_graphs import ArgmaxGraphs, sizes_with_a_second_graph
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.step.profiling import traced

_ARGMAX_GRAPHS = "ascend_spec_argmax_graphs"


class SpecProposer(Wrapper):
    HOST = AutoRegressiveSpeculator
    plugin: SpecState

    def __init__(self, speculator: AutoRegressiveSpeculator, state: SpecState) -> None:
        super().__init__(speculator, state)
        self._eager = speculator.speculative_config.enforce_eager
        self._capturing = self._captures_argmax = False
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
        if self.plugin.draft_sampler is not None:
            self._capture_argmax(stock)

    def _capture_argmax(self, capture: Stock) -> None:
        """Captures the full graphs again. A manager holds them, as the host may drop it."""
        managers = self.host.prefill_cudagraph_manager, self.host.decode_cudagraph_manager
        graphs, wanted = ArgmaxGraphs(), [self._with_a_second_graph(each) for each in managers]
        places = [
            (m.graphs, batch) for m, own in zip(managers, wanted, strict=True) for batch in own
        ]
        if not places:
            return
        with graphs.capturing(places), ExitStack() as undo:
            for table, batch in places:
                del table[batch]
            for manager, batches in zip(managers, wanted, strict=True):
                undo.callback(write, manager, _capture_descs=manager._capture_descs)
                write(manager, _capture_descs={CUDAGraphMode.FULL: batches})
            self._captures_argmax = True
            capture()
            self._captures_argmax = False
        setattr(managers[0], _ARGMAX_GRAPHS, graphs)

    def _with_a_second_graph(self, manager: Any) -> list[Any]:
        sizes = (batch.num_tokens for batch in manager.graphs)
        chosen = sizes_with_a_second_graph(sizes, self.host.vllm_config)
        return [batch for batch in manager.graphs if batch.num_tokens in chosen]

    @override
    @traced("draft")
    def propose(self, stock: Stock, *args: Any, dummy_run: bool = False, **kwargs: Any) -> Tensor:
        if (sampler := self.plugin.draft_sampler) is not None:
            if dummy_run:
                sampler.idle()
            if graphs := getattr(self.host.prefill_cudagraph_manager, _ARGMAX_GRAPHS, None):
                graphs.use(sampler.is_argmax(captured=False))
        return stock(*args, dummy_run=dummy_run, **kwargs)

    @override
    def sample_draft(
        self, stock: Stock, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        self.plugin.reporter.nan_drafts.watch(hidden_states)
        sampler = self.plugin.draft_sampler
        if sampler is None or self._captures_argmax or sampler.is_argmax(self._capturing):
            return stock(hidden_states, *args, **kwargs)
        logits = self.host.compute_draft_logits(hidden_states, 0)
        return sampler.sample(logits, self.host.current_draft_step, self._capturing)
