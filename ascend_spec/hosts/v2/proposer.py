"""Samples the drafts of the host's speculators.

These are wrappers and no mixins, as the host chooses some fast paths by a speculator's exact type.
"""

import itertools
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm_ascend.device.device_config import is_310p

from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.worker.optional_graphs import try_capture
from ascend_spec.hosts.worker.second_graphs import (
    ARGMAX,
    SecondGraphs,
    may_capture_without_the_draw,
    num_sizes_with_fewer_passes,
    sizes_with_a_second_graph,
    version_for,
)
from ascend_spec.hosts.worker.state import SpecState, WorkerWrapper
from ascend_spec.policy.schedule import Shape
from ascend_spec.step.draft_vocab import widened
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.profiling import traced

_HEADLESS = "headless"  # The name of the first pass's version without the LM head.


def proposer_for(speculator: DraftModelSpeculator, state: SpecState) -> "SpecProposer":
    kinds = DSparkProposer, DFlashProposer, AutoRegressiveProposer
    return next(kind for kind in kinds if isinstance(speculator, kind.HOST))(speculator, state)


class _ReleasedTogether(Wrapper):
    """Frees the second graphs when the host frees its own: for sleep, scaling or a recovery."""

    HOST = CudaGraphManager

    def __init__(self, host: CudaGraphManager, graphs: SecondGraphs) -> None:
        super().__init__(host)
        self._graphs = graphs

    @override
    def release_graphs(self, stock: Stock) -> None:
        self._graphs.free()
        stock()


class SpecProposer(WorkerWrapper):
    """Holds what all kinds of drafter share: their graphs, and the draw from hidden states."""

    HOST = DraftModelSpeculator

    def __init__(self, speculator: DraftModelSpeculator, state: SpecState) -> None:
        super().__init__(speculator, state)
        self._eager = speculator.speculative_config.enforce_eager
        self._capturing = self._captures_argmax = self._has_argmax = False
        # The host's capture of a draft model raises, so such a server could not start.
        self._uses_graphs = not (self._eager or speculator.method == "draft_model")

    @override
    def init_cudagraph_manager(self, stock: Stock, cudagraph_mode: CUDAGraphMode) -> None:
        if not (self._uses_graphs or self._eager) and cudagraph_mode != CUDAGraphMode.NONE:
            logger.warning("ascend_spec: this host cannot capture a draft model.")
        stock(cudagraph_mode if self._uses_graphs else CUDAGraphMode.NONE)
        for manager in filter(None, self._graph_managers()):
            _ReleasedTogether(manager, self._second_graphs).attach()

    @override
    def capture(self, stock: Stock) -> None:
        if not self._uses_graphs:
            return
        if self.state.draft_sampler is not None:
            self.state.draft_sampler.idle()
        self._second_graphs.free()
        self._capturing = True
        try:
            stock()
            self._capture_second_graphs(stock)
        finally:
            self._capturing = False

    @property
    def _second_graphs(self) -> SecondGraphs:
        """Returns them from the first manager, with which the host may drop them."""
        held = vars(self._graph_managers()[0] or self)
        return held.get("second_graphs") or held.setdefault("second_graphs", SecondGraphs())

    def _capture_second_graphs(self, capture: Stock) -> None:
        self._has_argmax = may_capture_without_the_draw(self.state, self.host.vllm_config)
        if self._has_argmax:
            wanted = [self._with_a_second_graph(each) for each in self._graph_managers()]
            self._capture_again(ARGMAX, "greedy batches", wanted, capture, is_argmax=True)

    def _capture_again(
        self, name: Hashable, what: str, wanted: list[list[Any]], capture: Stock, is_argmax: bool
    ) -> bool:
        """Captures these batches of each manager, and returns whether they found room."""
        managers, graphs = self._graph_managers(), self._second_graphs
        places = [
            (m.graphs, batch) for m, own in zip(managers, wanted, strict=True) for batch in own
        ]
        if not places or is_310p():  # There a capture frees the buffers of the one before.
            return True
        self._captures_argmax = is_argmax
        with graphs.capturing(name, places), ExitStack() as undo:
            for table, batch in places:
                del table[batch]
            for manager, batches in zip(managers, wanted, strict=True):
                undo.callback(set_existing_attrs, manager, _capture_descs=manager._capture_descs)
                set_existing_attrs(manager, _capture_descs={CUDAGraphMode.FULL: batches})
            runs = [(manager, "_warmup_for_capture") for manager in managers]
            is_captured = try_capture(capture, runs, self.host.vllm_config, what)
        self._captures_argmax = False
        if not is_captured:
            graphs.free(name)
        return is_captured

    def _with_a_second_graph(self, manager: Any) -> list[Any]:
        sizes = (batch.num_tokens for batch in manager.graphs)
        chosen = sizes_with_a_second_graph(sizes, self.host.vllm_config)
        return [batch for batch in manager.graphs if batch.num_tokens in chosen]

    @override
    @traced("draft")
    def propose(
        self,
        stock: Stock,
        *args: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        sampler, shape = self.state.draft_sampler, self.state.step_config.shape
        if sampler is not None and dummy_run:
            sampler.idle()
        if shape is None or shape.length != num_speculative_tokens:  # The host can skip drafts.
            shape = self.state.plan.shape_of(num_speculative_tokens)
        is_argmax = sampler is not None and sampler.is_argmax(captured=False)
        if self.state.some_rank_draws is not None:
            is_argmax = not self.state.some_rank_draws
        self._second_graphs.use_for(shape.passes, is_argmax, None if shape.length else _HEADLESS)
        count = self._count_for(shape)
        drafts: Tensor = stock(*args, dummy_run=dummy_run, num_speculative_tokens=count, **kwargs)
        return drafts if dummy_run else self.state.completed(drafts, shape)

    def _count_for(self, shape: Shape) -> int:
        """Returns the number of drafts to ask the host for."""
        return shape.passes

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

    def __init__(self, speculator: DraftModelSpeculator, state: SpecState) -> None:
        super().__init__(speculator, state)
        self._most_passes = state.plan.num_passes  # Or those of the version being captured.

    @override
    def init_cudagraph_manager(self, stock: Stock, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(stock, cudagraph_mode)
        if self._most_passes == 1:  # The graphs of the later passes would be empty.
            set_existing_attrs(self.host.decode_cudagraph_manager, _capture_descs={})

    @override
    def _prefill(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs | ({"skip_sample": True} if self._captures_headless else {}))

    @override
    def _fused_multi_step_decode(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        *given, passes = *args, *kwargs.values()  # A capture names the last argument.
        stock(*given, min(passes, self._most_passes))

    @override
    def _multi_step_decode(
        self,
        stock: Stock,
        num_reqs: int,
        skip_attn: bool,
        batch_desc: Any,
        num_tokens_across_dp: Tensor | None,
        seq_lens_cpu_upper_bound: Tensor,
        num_speculative_steps: int,
    ) -> None:
        given = num_reqs, skip_attn, batch_desc, num_tokens_across_dp, seq_lens_cpu_upper_bound
        host, passes = self.host, min(num_speculative_steps, self._most_passes)
        if batch_desc.cg_mode != CUDAGraphMode.FULL:
            return stock(*given, passes)
        if not self._second_graphs.has(version_for(passes, False), batch_desc):
            passes = self._most_passes
        # A replay must get the attention's parameters for just the passes that its graph has.
        num_spec_tokens = host.num_speculative_steps
        set_existing_attrs(host, num_speculative_steps=passes)
        try:
            return stock(*given, passes)
        finally:
            set_existing_attrs(host, num_speculative_steps=num_spec_tokens)

    @property
    def _host_captures_each_length(self) -> bool:
        is_dynamic = self.host.speculative_config.uses_dynamic_speculative_decoding()
        return bool(self.host.supports_decode_metadata_update and is_dynamic)

    def _count_for(self, shape: Shape) -> int:
        """Asks by the length where the host has a graph for that, which then has these passes."""
        is_usual = shape.passes > 1 and shape == self.state.plan.shape_of(shape.length)
        return shape.length if is_usual and self._host_captures_each_length else shape.passes

    def _capture_second_graphs(self, capture: Stock) -> None:
        """Adds a first pass without the LM head, for steps that neither verify nor make drafts."""
        super()._capture_second_graphs(capture)
        if 0 in self.state.plan.lengths:
            batches = self._with_a_second_graph(self.host.prefill_cudagraph_manager)
            without_drafts = [batch for batch in batches if batch.uniform_token_count == 1]
            self._captures_headless = True
            self._capture_again(_HEADLESS, "K=0", [without_drafts, []], capture, is_argmax=True)
            self._captures_headless = False
        if not self._host_captures_each_length:
            self._capture_fewer_passes(capture)

    def _capture_fewer_passes(self, capture: Stock) -> None:
        """Adds graphs for a schedule's passes, as the host's one holds all after the first."""
        plan, manager = self.state.plan, self.host.decode_cudagraph_manager
        fewer = sorted({shape.passes for shape in plan.shapes} - {0, 1, plan.num_passes})
        has_argmax = self._has_argmax and self._with_a_second_graph(manager)
        versions = [*itertools.product((False, True) if has_argmax else (False,), fewer)]
        count = num_sizes_with_fewer_passes(len(versions), self.host.vllm_config)
        batches = sorted(manager.graphs, key=lambda batch: batch.num_tokens)[:count][::-1]
        for is_argmax, self._most_passes in versions:
            name, what = version_for(self._most_passes, is_argmax), "fewer passes of the drafter"
            if not self._capture_again(name, what, [[], batches], capture, is_argmax):
                break
        self._most_passes = plan.num_passes

    def _graph_managers(self) -> list[Any]:
        return [self.host.prefill_cudagraph_manager, self.host.decode_cudagraph_manager]

    def _first_step(self) -> Tensor:
        return self.host.current_draft_step


class DFlashProposer(SpecProposer):
    """Serves DFlash, which makes all drafts in one pass."""

    HOST = DFlashSpeculator

    def attach(self) -> None:
        """Shortens the block by the drafts that are looked up."""
        host, shape = self.host, self.state.plan.shape_of()
        if shape.lookups:
            steps = torch.arange(shape.passes, dtype=torch.int32, device=host.device)
            set_existing_attrs(
                host,
                num_speculative_steps=shape.passes,
                num_query_per_req=host.num_query_per_req - shape.lookups,
                draft_tokens=host.draft_tokens[:, : shape.passes].contiguous(),
                sample_col=steps.repeat(host.max_num_reqs),
            )
        super().attach()

    @override
    def _num_graph_context_tokens(self, stock: Stock, num_reqs: int) -> int:
        """Counts all the rows that the target has verified, also beyond a shorter block."""
        looked_up = num_reqs * self.state.plan.lookup_drafts
        return int(min(stock(num_reqs) + looked_up, self.host.max_num_tokens))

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
        if self.state.plan.lookup_drafts:
            requests = torch.arange(self.host.max_num_reqs, device=self.host.device)
            set_existing_attrs(self.host, _anchor_idx=requests * self.host.num_query_per_req)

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
