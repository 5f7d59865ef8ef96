"""Extends the host's EAGLE, EAGLE3, MTP and draft-model proposers."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.ascend_forward_context import _EXTRA_CTX

from ascend_spec.hosts.draft_sampler import DraftSampler
from ascend_spec.hosts.faults import NanDrafts
from ascend_spec.hosts.log import logger
from ascend_spec.hosts.plan import Mixin
from ascend_spec.sequence_parallel import fill_shard, gather_outputs_sp_to_tp


class SpecProposer(Mixin):
    vllm_config: VllmConfig
    num_speculative_tokens: int
    use_cuda_graph: bool
    maybe_eager_context: AbstractContextManager[None]
    draft_sampler: DraftSampler | None = None

    def attach(self, use_sp: bool) -> None:
        """Takes the place of `__init__`: the host has built this proposer, but not loaded it."""
        self.use_sp = use_sp
        self.nan_drafts = NanDrafts(self.vllm_config.scheduler_config.max_num_seqs, self.device)
        self._runnable = self._run_merged_draft
        host_loads_eagerly = not isinstance(self.maybe_eager_context, nullcontext)
        self._eager = bool(self.speculative_config.enforce_eager) or host_loads_eagerly
        self.maybe_eager_context = nullcontext()
        full_graphs = self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        if self.use_cuda_graph and full_graphs and self.method == "draft_model":
            # The host never wraps a draft model for full graphs, and raises on capturing it.
            self.use_cuda_graph = False
            logger.warning("ascend_spec: this host cannot capture a draft model in this mode.")
        if use_sp and self.speculative_config.draft_model_config.is_moe:
            # The host demands this under FlashComm1, yet leaves it out of a draft model's config.
            self.speculative_config.draft_parallel_config.enable_expert_parallel = True
        if use_sp:
            length = -(-self.max_num_tokens // get_tp_group().world_size)
            self._hidden_shard = torch.zeros_like(self.hidden_states[:length])
            self._position_shard = torch.zeros(length, dtype=torch.int32, device=self.device)

    def _get_model(self) -> torch.nn.Module:
        if not self._eager:
            return super()._get_model()
        target_config = self.vllm_config
        self.vllm_config = _eager_copy(target_config)
        try:
            return super()._get_model()
        finally:
            self.vllm_config = target_config
            # Building the drafter's config points the host's global one at the copy.
            init_ascend_config(target_config)

    def dummy_run(self, *args: Any, **kwargs: Any) -> None:
        if self.draft_sampler is not None:
            self.draft_sampler.idle()
        super().dummy_run(*args, **kwargs)

    def _propose(self, **kwargs: Any) -> Tensor:
        longest = self.num_speculative_tokens
        length = getattr(kwargs["scheduler_output"], "draft_len", longest)
        if length == longest:
            return super()._propose(**kwargs)
        # A full graph has frozen the number of steps; a batch that is not uniform gets none.
        kwargs["target_model_batch_desc"] = replace(
            kwargs["target_model_batch_desc"], uniform=False
        )
        # The first pass runs even for no drafts, because it keeps the drafter's cache in step.
        self.num_speculative_tokens = max(length, 1)
        try:
            drafts = super()._propose(**kwargs)
        finally:
            self.num_speculative_tokens = longest
        return torch.nn.functional.pad(drafts, (0, longest - drafts.shape[1]))

    def set_inputs_first_pass(self, *, cad: Any, **kwargs: Any) -> Any:
        if self.needs_extra_input_slots:
            # The host counts requests by this table, which keeps the rows of a padded batch.
            cad.block_table_tensor = cad.block_table_tensor[: cad.num_reqs]
        result = super().set_inputs_first_pass(cad=cad, **kwargs)
        if not self.needs_extra_input_slots and self.pcp_size * self.dcp_size == 1:
            # After a rejection a request's last input is left to a neighbour or an earlier step,
            # and the host's later draft steps attend to it.
            self.input_ids[cad.query_start_loc[1:] - 1] = kwargs["next_token_ids"]
        return result

    def _run_merged_draft(self, num_input_tokens: int, *args: Any, **kwargs: Any) -> Tensor:
        _EXTRA_CTX.flash_comm_v1_enabled = self.use_sp
        if self.use_sp:
            _EXTRA_CTX.mmrs_fusion = False  # As the host has it for every drafter under SP.
            self._begin_sp_step(num_input_tokens)
        with self._intercepting_logits():
            return super()._run_merged_draft(num_input_tokens, *args, **kwargs)

    def maybe_pad_and_reduce(
        self, hidden_states: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Every rank holds the same inputs, so each takes its slice and nothing is summed."""
        if not self.use_sp:
            return hidden_states, positions
        length, rank = self._begin_sp_step(len(hidden_states)), get_tp_group().rank_in_group
        if self.method == "mtp":
            if self.is_multimodal_model:  # Its first layer takes whole inputs.
                return hidden_states, positions
            positions = fill_shard(self._position_shard[:length], positions, rank)
        return fill_shard(self._hidden_shard[:length], hidden_states, rank), positions

    def maybe_all_gather_and_unpad(
        self, last_hidden_states: Tensor, positions: Tensor, hidden_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self.use_sp:
            return last_hidden_states, positions, hidden_states
        group = get_tp_group().device_group
        gathered = gather_outputs_sp_to_tp(last_hidden_states, self._step_tokens, group)
        if hidden_states is last_hidden_states:
            hidden_states = gathered
        elif hidden_states is not None:
            hidden_states = gather_outputs_sp_to_tp(hidden_states, self._step_tokens, group)
        return gathered, positions, hidden_states

    def _begin_sp_step(self, num_tokens: int) -> int:
        """Tell the layers this step's padding, and return the length of a slice."""
        world_size = get_tp_group().world_size
        # Under DP the host pads every rank's tokens to one length.
        padded = _EXTRA_CTX.padded_length or -(-num_tokens // world_size) * world_size
        _EXTRA_CTX.pad_size = padded - num_tokens
        self._step_tokens = num_tokens
        return int(padded // world_size)

    @contextmanager
    def _intercepting_logits(self) -> Iterator[None]:
        """The host takes `compute_logits(...).argmax()` deep inside its drafting loop."""
        sampler, compute_logits = self.draft_sampler, self.model.compute_logits
        captured = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL
        steps = itertools.count()

        def intercepted(hidden_states: Tensor) -> "Tensor | _DraftLogits":
            self.nan_drafts.watch(hidden_states)
            logits = compute_logits(hidden_states)
            if sampler is None:
                return logits
            return _DraftLogits(logits, lambda own: sampler.sample(own, next(steps), captured))

        self.model.compute_logits = intercepted
        try:
            yield
        finally:
            self.model.compute_logits = compute_logits


@dataclass(frozen=True, eq=False)
class _DraftLogits:
    """All that the host's loop does with logits, with our draw in the place of `argmax`."""

    logits: Tensor
    draw: Callable[[Tensor], Tensor]

    @property
    def shape(self) -> torch.Size:
        return self.logits.shape

    def __getitem__(self, rows: slice) -> "_DraftLogits":
        return _DraftLogits(self.logits[rows], self.draw)

    def argmax(self, dim: int) -> Tensor:
        return self.draw(self.logits)


def _eager_copy(config: VllmConfig) -> VllmConfig:
    """A config to load an uncompiled drafter with, sharing nothing that loading changes."""
    compilation = config.compilation_config
    # The exceptions: the drafter's layers must register beside the target's.
    registries = (compilation.static_forward_context, compilation.static_all_moe_layers)
    eager = copy.copy(config)
    eager.compilation_config = copy.deepcopy(compilation, {id(own): own for own in registries})
    eager.compilation_config.mode = CompilationMode.NONE
    eager.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    eager.additional_config = copy.deepcopy(config.additional_config)
    return eager
