"""Sequence parallelism in the drafter, on the releases that leave it to the proposer."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm_ascend.ascend_forward_context import _EXTRA_CTX

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import only_where, override, write
from ascend_spec.hosts.plan import Plan
from ascend_spec.hosts.v1.proposer import SpecProposer
from ascend_spec.sequence_parallel import gather_outputs_sp_to_tp, split_inputs_tp_to_sp
from ascend_spec.step.faults import NanDrafts


@only_where(traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER)
class SlicingProposer(SpecProposer):
    def attach(self, plan: Plan, nan_drafts: NanDrafts) -> None:
        super().attach(plan, nan_drafts)
        self._use_sp, speculative = plan.drafter_sp, self.speculative_config
        if not self._use_sp:
            return
        if speculative.draft_model_config.is_moe:
            # The host demands this under FlashComm1, yet leaves it out of a draft model's config.
            write(speculative.draft_parallel_config, enable_expert_parallel=True)
        length = -(-self.max_num_tokens // get_tp_group().world_size)
        self._hidden_shard = torch.zeros_like(self.hidden_states[:length])
        self._position_shard = torch.zeros(length, dtype=torch.int32, device=self.device)

    @override
    def _run_merged_draft(self, num_input_tokens: int, *args: Any, **kwargs: Any) -> Tensor:
        write(_EXTRA_CTX, flash_comm_v1_enabled=self._use_sp)
        if self._use_sp:
            write(_EXTRA_CTX, mmrs_fusion=False)  # As the host has it for every drafter under SP.
            self._begin_sp_step(num_input_tokens)
        return super()._run_merged_draft(num_input_tokens, *args, **kwargs)

    @override
    def maybe_pad_and_reduce(
        self, hidden_states: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Every rank holds the same inputs, so each takes its slice and nothing is summed."""
        if not self._use_sp:
            return hidden_states, positions
        length, group = self._begin_sp_step(len(hidden_states)), get_tp_group()
        place = (group.rank_in_group, group.world_size)
        if self.method == "mtp":
            if self.is_multimodal_model:  # Its first layer takes whole inputs.
                return hidden_states, positions
            positions = split_inputs_tp_to_sp(positions, *place, out=self._position_shard[:length])
        shard = split_inputs_tp_to_sp(hidden_states, *place, out=self._hidden_shard[:length])
        return shard, positions

    @override
    def maybe_all_gather_and_unpad(
        self, last_hidden_states: Tensor, positions: Tensor, hidden_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self._use_sp:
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
        write(_EXTRA_CTX, pad_size=padded - num_tokens)
        self._step_tokens = num_tokens
        return int(padded // world_size)
