"""Runs the drafter with sequence parallelism, on the releases that leave it to the proposer."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm_ascend.ascend_forward_context import _EXTRA_CTX
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Stock, Wrapper, override, set_existing_attrs
from ascend_spec.sampling.sequence_parallel import gather_outputs_sp_to_tp, split_inputs_tp_to_sp


class DrafterSp(Wrapper):
    """Slices the drafter's tokens among the TP ranks, or keeps the host from doing so."""

    HOST, RELEASES = AscendSpecDecodeBaseProposer, traits.LEAVES_DRAFTER_SP_TO_THE_PROPOSER

    def __init__(self, proposer: Any, use_sp: bool) -> None:
        super().__init__(proposer)
        self._use_sp, speculative = use_sp, self.host.speculative_config
        if not self._use_sp:
            return
        if speculative.draft_model_config.is_moe:
            # The host demands this under FlashComm1, yet leaves it out of a draft model's config.
            set_existing_attrs(speculative.draft_parallel_config, enable_expert_parallel=True)
        length = -(-self.host.max_num_tokens // get_tp_group().world_size)
        self._hidden_shard = torch.zeros_like(self.host.hidden_states[:length])
        self._position_shard = torch.zeros(length, dtype=torch.int32, device=self.host.device)

    @override
    def _run_merged_draft(
        self, stock: Stock, num_input_tokens: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        set_existing_attrs(_EXTRA_CTX, flash_comm_v1_enabled=self._use_sp)
        if self._use_sp:
            set_existing_attrs(_EXTRA_CTX, mmrs_fusion=False)  # As for the host's own drafters.
            self._begin_sp_step(num_input_tokens)
        return stock(num_input_tokens, *args, **kwargs)

    @override
    def maybe_pad_and_reduce(
        self, stock: Stock, hidden_states: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns this rank's slice. Every rank holds the same inputs, so nothing is summed."""
        if not self._use_sp:
            return hidden_states, positions
        length, group = self._begin_sp_step(len(hidden_states)), get_tp_group()
        place = (group.rank_in_group, group.world_size)
        if self.host.method == "mtp":
            if self.host.is_multimodal_model:  # Its first layer takes whole inputs.
                return hidden_states, positions
            positions = split_inputs_tp_to_sp(positions, *place, out=self._position_shard[:length])
        shard = split_inputs_tp_to_sp(hidden_states, *place, out=self._hidden_shard[:length])
        return shard, positions

    @override
    def maybe_all_gather_and_unpad(
        self,
        stock: Stock,
        last_hidden_states: Tensor,
        positions: Tensor,
        hidden_states: Tensor | None = None,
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
        """Tells the layers this step's padding, and returns the length of a slice."""
        world_size = get_tp_group().world_size
        # Under DP the host pads every rank's tokens to one length.
        padded = _EXTRA_CTX.padded_length or -(-num_tokens // world_size) * world_size
        set_existing_attrs(_EXTRA_CTX, pad_size=padded - num_tokens)
        self._step_tokens = num_tokens
        return int(padded // world_size)
