"""Samples the drafts of the host's speculators.

These are wrappers and no mixins, as the host chooses some fast paths by a speculator's exact type.
"""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm_ascend.device.device_config import is_310p

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import Stock, override, set_existing_attrs
from ascend_spec.hosts.worker.optional_graphs import try_capture
from ascend_spec.hosts.worker.second_graphs import SecondGraphs, sizes_with_a_second_graph
from ascend_spec.hosts.worker.state import SpecState, WorkerWrapper
from ascend_spec.step.draft_vocab import widened
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.profiling import traced

_ARGMAX_GRAPHS, _HEADLESS_GRAPHS = "ascend_spec_argmax_graphs", "ascend_spec_headless_graphs"


def proposer_for(speculator: DraftModelSpeculator, state: SpecState) -> "SpecProposer":
    kinds = DSparkProposer, DFlashProposer, AutoRegressiveProposer
    return next(kind for kind in kinds if isinstance(speculator, kind.HOST))(speculator, state)


class SpecProposer(WorkerWrapper):
    """Holds what all kinds of drafter share: their graphs, and the draw from hidden states."""

    HOST = DraftModelSpeculator

    def __init__(self, speculator: DraftModelSpeculator, state: SpecState) -> None:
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
        if self.state.draft_sampler is not None:
            self.state.draft_sampler.idle()
        self._capturing = True
        try:
            stock()
        finally:
            self._capturing = False
        self._capture_second_graphs(stock)

    def release_second_graphs(self) -> None:
        for name in (_ARGMAX_GRAPHS, _HEADLESS_GRAPHS):
            getattr(self._graph_managers()[0], name, SecondGraphs()).clear()

    def _capture_second_graphs(self, capture: Stock) -> None:
        if self.state.draft_sampler is not None:
            self._captures_argmax = True
            wanted = [self._with_a_second_graph(each) for each in self._graph_managers()]
            self._capture_again(_ARGMAX_GRAPHS, "greedy batches", wanted, capture)
            self._captures_argmax = False

    def _capture_again(self, name: str, what: str, wanted: list[list[Any]], capture: Stock) -> None:
        """Captures these batches of each manager. The first holds them, as the host may drop it."""
        managers, graphs = self._graph_managers(), SecondGraphs()
        places = [
            (m.graphs, batch) for m, own in zip(managers, wanted, strict=True) for batch in own
        ]
        if not places or is_310p():  # There a capture frees the buffers of the one before.
            return
        with graphs.capturing(places), ExitStack() as undo:
            for table, batch in places:
                del table[batch]
            for manager, batches in zip(managers, wanted, strict=True):
                undo.callback(set_existing_attrs, manager, _capture_descs=manager._capture_descs)
                set_existing_attrs(manager, _capture_descs={CUDAGraphMode.FULL: batches})
            runs = [(manager, "_warmup_for_capture") for manager in managers]
            is_captured = try_capture(capture, runs, self.host.vllm_config, what)
        setattr(managers[0], name, graphs if is_captured else SecondGraphs())

    def _with_a_second_graph(self, manager: Any) -> list[Any]:
        sizes = (batch.num_tokens for batch in manager.graphs)
        chosen = sizes_with_a_second_graph(sizes, self.host.vllm_config)
        return [batch for batch in manager.graphs if batch.num_tokens in chosen]

    @override
    @traced("draft")
    def propose(self, stock: Stock, *args: Any, dummy_run: bool = False, **kwargs: Any) -> Tensor:
        if (sampler := self.state.draft_sampler) is not None:
            if dummy_run:
                sampler.idle()
            if graphs := getattr(self._graph_managers()[0], _ARGMAX_GRAPHS, None):
                graphs.use(sampler.is_argmax(captured=False))
        headless = getattr(self._graph_managers()[0], _HEADLESS_GRAPHS, None) or SecondGraphs()
        headless.use(kwargs.get("num_speculative_tokens") == 0)
        try:
            return stock(*args, dummy_run=dummy_run, **kwargs)
        finally:
            headless.use(False)

    @override
    def sample_draft(
        self,
        stock: Stock,
        hidden_states: Tensor,
        sample_src_positions: Tensor,
        idx_mapping: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        rows_per_req = kwargs.get(
            "num_steps", 1
        )  # DFlash has a row for each of a request's drafts.
        self.state.reporter.nan_drafts.watch(hidden_states[::rows_per_req])
        if (sampler := self._sampler_if_drawing()) is None:
            given = sample_src_positions, idx_mapping, temperature, seeds, draft_step
            return stock(hidden_states, *given, *args, **kwargs)
        logits = self.host.compute_draft_logits(hidden_states, 0)
        self.host._maybe_predict_acceptance(logits, idx_mapping, draft_step)
        return sampler.sample(logits, self._first_step(), self._capturing, rows_per_req)

    def _sampler_if_drawing(self) -> DraftSampler | None:
        sampler = self.state.draft_sampler
        is_argmax = sampler is None or self._captures_argmax or sampler.is_argmax(self._capturing)
        return None if is_argmax else sampler

    def _graph_managers(self) -> list[Any]:
        raise NotImplementedError

    def _first_step(self) -> int | Tensor:
        """Returns the draft step of each request's first row in this pass."""
        return 0


class AutoRegressiveProposer(SpecProposer):
    """Serves EAGLE, EAGLE3, MTP and draft models, which make one pass for each draft."""

    HOST = AutoRegressiveSpeculator
    _captures_headless = False

    @override
    def _prefill(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs | ({"skip_sample": True} if self._captures_headless else {}))

    def _capture_second_graphs(self, capture: Stock) -> None:
        """Adds a first pass without the LM head, for steps that neither verify nor make drafts."""
        super()._capture_second_graphs(capture)
        if 0 in self.state.plan.lengths:
            batches = self._with_a_second_graph(self.host.prefill_cudagraph_manager)
            without_drafts = [batch for batch in batches if batch.uniform_token_count == 1]
            self._captures_headless = True
            self._capture_again(_HEADLESS_GRAPHS, "K=0", [without_drafts, []], capture)
            self._captures_headless = False

    def _graph_managers(self) -> list[Any]:
        return [self.host.prefill_cudagraph_manager, self.host.decode_cudagraph_manager]

    def _first_step(self) -> Tensor:
        return self.host.current_draft_step


class DFlashProposer(SpecProposer):
    """Serves DFlash, which makes all drafts in one pass."""

    HOST = DFlashSpeculator

    def _graph_managers(self) -> list[Any]:
        return [self.host.query_cudagraph_manager]


class DSparkProposer(DFlashProposer):
    """Serves DSpark, which after that pass draws each draft with a bias from the one before."""

    HOST = DSparkSpeculator

    def attach(self) -> None:
        if self.state.plan.serves_sampling:
            # The first would leave the bias to the host's draw. The second would give each rank
            # only some of the batch's rows.
            set_existing_attrs(self.host, _fuse_markov_bias=False, _sharded_sequential_comm=None)
        super().attach()

    @override
    def _sample_logits(
        self,
        stock: Stock,
        logits: Tensor,
        idx_map: Tensor,
        sample_pos: Tensor,
        step: int,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if step == 0:  # NaN in the pass reaches every logit. With a top-k, it is in the largest.
            self.state.reporter.nan_drafts.watch(logits.amax(1, keepdim=True))
        if (sampler := self._sampler_if_drawing()) is None:
            return stock(logits, idx_map, sample_pos, step, *args, **kwargs)
        self.host._maybe_predict_acceptance(logits, idx_map, self.host._step_cols[step])
        offsets = getattr(self.host.model, "draft_id_to_target_id", None)
        return sampler.sample(widened(logits, offsets, sampler.vocab), step, self._capturing)
