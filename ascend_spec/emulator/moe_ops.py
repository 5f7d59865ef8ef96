"""The operators of an unquantised mixture of experts, with softmax routing and no expert groups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def moe_gating_top_k(
    x: Tensor, *, k: int, renorm: int, routed_scaling_factor: float, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    if options["norm_type"] or options["group_count"] > 1 or options["bias_opt"] is not None:
        raise NotImplementedError("the NPU emulator has no moe_gating_top_k but for plain softmax")
    scores = x.softmax(-1)
    weights, experts = scores.topk(k)
    if renorm:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * routed_scaling_factor, experts.int(), scores


def npu_moe_init_routing_custom(
    x: Tensor, expert_ids: Tensor, *, active_expert_range: Sequence[int], **options: Any
) -> tuple[Tensor, Tensor, Tensor, None]:
    """A row for each choice, by expert; the row of each choice, or -1; each local expert's count."""
    first, end = active_expert_range
    choices = expert_ids.flatten().long()
    is_local = (choices >= first) & (choices < end)
    order = torch.where(is_local, choices, end).argsort(stable=True)
    counts = torch.bincount(choices[is_local] - first, minlength=end - first)
    rows = torch.where(is_local, order.argsort(), -1).int()
    return x[order // expert_ids.shape[1]], rows, counts, None


def npu_grouped_matmul(
    *,
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    group_list: Tensor,
    group_list_type: int,
    bias: None,
    **layout: Any,
) -> list[Tensor]:
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    output = x[0].new_zeros(len(x[0]), weight[0].shape[2])
    for matrix, start, end in zip(weight[0], [0, *ends], ends, strict=False):
        output[start:end] = x[0][start:end] @ matrix
    return [output]


def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor
) -> Tensor:
    return (permuted_tokens[sorted_indices.long()].view(*probs.shape, -1) * probs[..., None]).sum(1)
