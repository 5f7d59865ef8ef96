"""Emulates MC2, which sends tokens to their experts' ranks. Ranks need not have equal batches."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_spec.emulator.operators.quantised import npu_dynamic_quant
from ascend_spec.emulator.operators.registry import TORCH_NPU, Fixed, stands_for

_PLAIN: Fixed = {"expert_shard_type": [0], "shared_expert_rank_num": [0], "comm_alg": ["", None]}
_QUANTISE, _COUNTS = 2, 1


@stands_for(TORCH_NPU, reads_values=True, only=_PLAIN, ignores="group_ep")
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    *,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    global_bs: int,  # All ranks' most tokens together, or 0 if each has as many as this one.
    expert_token_nums_type: int,
    quant_mode: int,
    x_active_mask: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns all ranks' tokens for this rank's experts, by expert, in a buffer of a fixed size.

    The third result says, for each row, which rank's choice it is and which of that rank's.
    """
    if x_active_mask is not None:
        expert_ids = expert_ids.where(x_active_mask[:, None], -1)
    top_k, own = expert_ids.shape[1], moe_expert_num // ep_world_size
    sent = _from_all_ranks((x, expert_ids.flatten()))
    routed = sorted(
        (expert % own, rank, choice)
        for rank, (_, experts) in enumerate(sent)
        for choice, expert in enumerate(experts.tolist())
        if expert // own == ep_rank_id
    )
    rows = x.new_zeros((global_bs or len(x) * ep_world_size) * min(top_k, own), x.shape[1])
    origins, counts = torch.full((len(rows), 2), -1), torch.zeros(own, dtype=torch.int64)
    for row, (expert, rank, choice) in enumerate(routed):
        rows[row], origins[row] = sent[rank][0][choice // top_k], torch.tensor([rank, choice])
        counts[expert] += 1
    rows, scales = npu_dynamic_quant(rows) if quant_mode == _QUANTISE else (rows, None)
    group_list = counts if expert_token_nums_type == _COUNTS else counts.cumsum(0)
    return rows, scales, origins, group_list, counts.int(), None, None


@stands_for(
    TORCH_NPU,
    reads_values=True,
    only={**_PLAIN, "comm_quant_mode": [0]},
    ignores="group_ep ep_world_size moe_expert_num global_bs ep_send_counts x_active_mask",
)
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    *,
    assist_info_for_combine: Tensor,
    expert_scales: Tensor,
    ep_rank_id: int,
) -> Tensor:
    """Returns the weighted sum of each of this rank's tokens' expert outputs."""
    chosen = expand_x.new_zeros(expert_ids.numel(), expand_x.shape[1])
    for rows, origins in _from_all_ranks((expand_x, assist_info_for_combine)):
        ours = origins[:, 0] == ep_rank_id
        chosen[origins[ours, 1]] = rows[ours]
    weighted = chosen.view(*expert_ids.shape, -1) * expert_scales[..., None]
    return weighted.sum(1).to(expand_x.dtype)


def _from_all_ranks(tensors: tuple[Tensor, Tensor]) -> list[Any]:
    from vllm_ascend.distributed.parallel_state import get_mc2_group

    group = get_mc2_group()
    gathered: list[Any] = [None] * group.world_size
    # Cloned, because pickling a view would send all of its buffer.
    dist.all_gather_object(gathered, [t.clone() for t in tensors], group=group.cpu_group)
    return gathered
