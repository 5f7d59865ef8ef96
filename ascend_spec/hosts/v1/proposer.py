"""Extends the host's EAGLE, EAGLE3, MTP, draft-model, DFlash and DSpark proposers."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.forward_context import BatchDescriptor, ForwardContext, get_forward_context
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.compilation.acl_graph import ACLGraphWrapper
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts import traits
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.patching import Mixin, Stock, Wrapper, override, set_existing_attrs
from ascend_spec.hosts.v1.drafter_graphs import DrafterGraphs
from ascend_spec.hosts.v1.drafter_sp import DrafterSp
from ascend_spec.hosts.v1.dspark import drawing_for_dspark
from ascend_spec.hosts.v1.short_block import shorten_the_block
from ascend_spec.hosts.worker.second_graphs import version_for
from ascend_spec.hosts.worker.state import SpecState
from ascend_spec.policy.schedule import Shape
from ascend_spec.step.profiling import traced


class SpecProposer(Mixin):
    HOST = AscendSpecDecodeBaseProposer

    def attach(self, state: SpecState) -> None:
        """Sets it up. It stands for `__init__`: the host has built it, but loaded no model yet."""
        self._spec, plan = state, state.plan
        if traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER.holds() and self.method != "dspark":
            DrafterSp(self, plan.drafter_sp).attach()
        if traits.KEEPS_GQA_TASKS_IN_THEIR_GRAPH.holds():
            _TasksOfThePasses(self, self._of_its_passes).attach()
        if self.parallel_drafting and plan.lookup_drafts:
            shorten_the_block(self, plan.shape_of())
        self.second_graphs = DrafterGraphs()
        self._shape = self._made = (
            plan.shape_of()
        )  # What the step wants, and what the drafter makes.
        self._drafts_all = False
        speculative = self.speculative_config
        host_loads_eagerly = not isinstance(self.maybe_eager_context, nullcontext)
        self._eager = bool(speculative.enforce_eager) or host_loads_eagerly or plan.eager_drafter
        set_existing_attrs(self, use_cuda_graph=self.use_cuda_graph and not plan.eager_drafter)
        set_existing_attrs(self, _runnable=self._run_merged_draft)
        set_existing_attrs(self, maybe_eager_context=nullcontext())
        full_graphs = self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        if self.use_cuda_graph and full_graphs and self.method == "draft_model":
            # The host never wraps a draft model for full graphs, and raises on capturing it.
            set_existing_attrs(self, use_cuda_graph=False)
            logger.warning("ascend_spec: this host cannot capture a draft model in this mode.")
        if plan.serves_sampling and traits.SAMPLES_DRAFTS.holds():
            set_existing_attrs(self, _enable_probabilistic_draft_probs=False)  # We draw them.

    def draft_next(self, shape: Shape) -> None:
        self._shape = shape
        if not self._drafts_all:
            self._made = shape

    def use_graphs(self, is_argmax: bool) -> None:
        """Chooses the version of the graphs for the next drafts."""
        if not self.second_graphs.is_recapturing:
            self.second_graphs.use_for(self._made.passes, is_argmax)

    def draft_all(self) -> None:
        """Makes it draft the most from now on. A step then uses the first few."""
        self._drafts_all = True

    @override
    def _get_model(self) -> torch.nn.Module:
        if not self._eager:
            return super()._get_model()
        target_config = self.vllm_config
        set_existing_attrs(self, vllm_config=_eager_copy(target_config))
        try:
            return super()._get_model()
        finally:
            set_existing_attrs(self, vllm_config=target_config)
            # Building the drafter's config points the host's global one at the copy.
            init_ascend_config(target_config)

    @override
    def dummy_run(self, *args: Any, **kwargs: Any) -> None:
        if self._spec.draft_sampler is not None:
            self._spec.draft_sampler.idle()
        self.use_graphs(is_argmax=False)
        if not self.second_graphs.is_recapturing:
            batch = kwargs.get("batch_descriptor")
            is_full = kwargs.get("aclgraph_runtime_mode") == CUDAGraphMode.FULL
            if is_full and not self._has_full_graph(batch):
                kwargs["aclgraph_runtime_mode"] = CUDAGraphMode.NONE
        # The host counts the requests by the length, so the passes are cut further inside.
        with self._drafting(self._made.passes if self.parallel_drafting else self._made.length):
            super().dummy_run(*args, **kwargs)

    @override
    @traced("draft")
    def _propose(
        self, *, next_token_ids: Tensor, target_model_batch_desc: BatchDescriptor, **kwargs: Any
    ) -> Tensor:
        sampler, passes = self._spec.draft_sampler, self._made.passes
        # Where ranks vote, the result replaces this choice before the replay.
        self.use_graphs(sampler is not None and sampler.is_argmax(captured=False))
        batch = target_model_batch_desc
        if passes < self.runner.num_spec_tokens and traits.TELLS_THE_PROPOSER_ITS_LENGTH.holds():
            kwargs["num_speculative_tokens"] = max(passes, 1)
        batch = batch if self._has_full_graph(batch) else replace(batch, uniform=False)
        with self._drafting(passes):
            drafts: Tensor = super()._propose(
                next_token_ids=next_token_ids, target_model_batch_desc=batch, **kwargs
            )
        if drafts.shape[1] < passes:  # The host's own schedule has shortened them.
            return drafts
        return self._spec.completed(drafts[:, :passes], self._shape)

    def _has_full_graph(self, batch: BatchDescriptor | None) -> bool:
        """Returns whether one has the step's passes, after the length that the target verified."""
        verified = self._spec.plan.shape_of(self.runner.uniform_decode_query_len - 1)
        passes = self._made.passes
        return passes == verified.passes or self.second_graphs.has(
            version_for(passes, False), batch
        )

    @contextmanager
    def _drafting(self, count: int) -> Iterator[None]:
        before = self.num_speculative_tokens
        # The first pass runs even for no drafts, because it keeps the drafter's cache in step.
        set_existing_attrs(self, num_speculative_tokens=max(count, 1))
        try:
            yield
        finally:
            set_existing_attrs(self, num_speculative_tokens=before)

    @override
    def _run_merged_draft(self, num_input_tokens: int, *args: Any, **kwargs: Any) -> Tensor:
        passes = min(self._made.passes, self.num_speculative_tokens)
        with self._drafting(passes), self._intercepting_logits():
            return super()._run_merged_draft(num_input_tokens, *args, **kwargs)

    @override
    def _update_full_graph_params(
        self, forward_context: ForwardContext, num_tokens: int, draft_attn_metadatas: Any = None
    ) -> None:
        by_pass = draft_attn_metadatas and self._of_its_passes(draft_attn_metadatas)
        super()._update_full_graph_params(forward_context, num_tokens, by_pass)

    def _of_its_passes(self, attn_metadatas: list[Any]) -> list[Any]:
        """Leaves out what a dummy run has built for passes that the graph lacks."""
        return attn_metadatas[: max(self._made.passes, 1)]

    @override
    def compute_draft_token_ids(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Watches for NaN under `enable_reduce_sample`, which may skip `compute_logits`."""
        rows_per_req = self.num_speculative_tokens if self.parallel_drafting else 1
        self._spec.reporter.nan_drafts.watch(hidden_states[::rows_per_req])
        return super().compute_draft_token_ids(hidden_states, *args, **kwargs)

    @contextmanager
    def _intercepting_logits(self) -> Iterator[None]:
        """Makes our draw the largest logit, as the host takes an argmax deep inside its loop."""
        sampler, compute_logits = self._spec.draft_sampler, self.model.compute_logits
        context: ForwardContext = get_forward_context()
        captured, steps = context.cudagraph_runtime_mode == CUDAGraphMode.FULL, itertools.count()
        if captured and isinstance(self._runnable, ACLGraphWrapper):
            self.second_graphs.note(self._runnable, context.batch_descriptor, self._made.length)
        if self.second_graphs.captures_argmax:
            sampler = None
        if self.method == "dspark":
            nan_drafts, rows_per_req = self._spec.reporter.nan_drafts, self.num_speculative_tokens
            with drawing_for_dspark(self.model, sampler, nan_drafts, rows_per_req, captured):
                yield
            return
        # A parallel drafter gives all of a request's drafts in one pass, in consecutive rows.
        rows_per_req = self.num_speculative_tokens if self.parallel_drafting else 1

        def intercepted(hidden_states: Tensor) -> Tensor:
            self._spec.reporter.nan_drafts.watch(hidden_states[::rows_per_req])
            if not self._made.passes:  # No token is wanted, so the LM head can rest.
                return hidden_states.flatten(1)[:, :1]
            logits = compute_logits(hidden_states)
            if sampler is None:
                return logits
            return sampler.logits_with_draw_on_top(logits, next(steps), captured, rows_per_req)

        set_existing_attrs(self.model, compute_logits=intercepted)
        try:
            yield
        finally:
            set_existing_attrs(self.model, compute_logits=compute_logits)


class _TasksOfThePasses(Wrapper):
    HOST, RELEASES = AscendSpecDecodeBaseProposer, traits.KEEPS_GQA_TASKS_IN_THEIR_GRAPH

    def __init__(self, proposer: Any, of_its_passes: Callable[[list[Any]], list[Any]]) -> None:
        super().__init__(proposer)
        self._of_its_passes = of_its_passes

    @override
    def _maybe_update_metadata(
        self, stock: Stock, att_backend: Any, multi_steps_attn_metadata: list[Any]
    ) -> None:
        stock(att_backend, self._of_its_passes(multi_steps_attn_metadata))


def _eager_copy(config: VllmConfig) -> VllmConfig:
    """Returns a config to load an uncompiled drafter, sharing nothing that loading changes."""
    shared = config.compilation_config
    # The exceptions: the drafter's layers must register beside the target's.
    registries = (shared.static_forward_context, shared.static_all_moe_layers)
    compilation = copy.deepcopy(shared, {id(registry): registry for registry in registries})
    set_existing_attrs(compilation, mode=CompilationMode.NONE, cudagraph_mode=CUDAGraphMode.NONE)
    eager, additional = copy.copy(config), copy.deepcopy(config.additional_config)
    set_existing_attrs(eager, compilation_config=compilation, additional_config=additional)
    return eager
