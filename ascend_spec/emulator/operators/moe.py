"""Emulates mixtures of experts: routing, and the matrix product of each expert with its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ascend_spec.emulator.operators.attention import segments
from ascend_spec.emulator.operators.dense import clamped_swiglu
from ascend_spec.emulator.operators.quantised import as_floats, npu_dynamic_quant, unpacked
from ascend_spec.emulator.operators.registry import CUSTOM, TORCH_NPU, Fixed, stands_for

_SIGMOID, _ROOT_OF_SOFTPLUS = 1, 2
_QUANTISE = 1
_GATING: Fixed = {"group_select_mode": [1], "out_flag": [False]}
_ROUTING: Fixed = {"expert_tokens_num_type": [1], "expert_tokens_num_flag": [True]}


@stands_for(TORCH_NPU, only=_GATING)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    k_group: int,
    group_count: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Picks each token's `k` experts, and returns their weights, their ids and all scores.

    The bias takes part in the choice alone. A group is ranked by its two best experts.
    """
    scores = x.float().sigmoid() if norm_type == _SIGMOID else x.float().softmax(-1)
    merit = scores if bias is None else scores + bias
    if group_count > 1:
        by_group = merit.view(len(x), group_count, -1)
        rank = by_group.topk(2).values.sum(2).argsort(descending=True, stable=True).argsort()
        merit = by_group.where(rank[..., None] < k_group, -torch.inf).flatten(1)
    experts = merit.topk(k).indices
    weights = scores.gather(1, experts)
    if renorm or norm_type == _SIGMOID:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores


@stands_for(CUSTOM, only=_GATING)
def moe_gating_top_k(
    x: Tensor,
    *,
    k: int,
    k_group: int,
    group_count: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
    bias_opt: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return npu_moe_gating_top_k(
        x,
        k,
        k_group=k_group,
        group_count=group_count,
        renorm=renorm,
        norm_type=norm_type,
        routed_scaling_factor=routed_scaling_factor,
        eps=eps,
        bias=bias_opt,
    )


@stands_for(
    CUSTOM,
    only={**_GATING, "k_group": [1], "group_count": [1], "norm_type": [_ROOT_OF_SOFTPLUS]},
    ignores="renorm image_sentinel_lo image_sentinel_count",
)
def moe_gating_top_k_hash(
    *,
    x: Tensor,
    k: int,
    routed_scaling_factor: float,
    eps: float,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Routes as DeepSeek-V4 does. In its first layers a table gives each token id its experts."""
    scores = softplus(x.float()).sqrt()
    if tid2eid is None or input_ids is None:
        experts = (scores if bias is None else scores + bias).topk(k).indices
    else:
        experts = tid2eid[input_ids.long().clamp(min=0)].long()
    weights = scores.gather(1, experts)
    weights = routed_scaling_factor * weights / (weights.sum(1, keepdim=True) + eps)
    return weights.to(x.dtype), experts.int(), scores


@stands_for(
    CUSTOM,
    "npu_moe_init_routing_custom",
    reads_values=True,
    only=_ROUTING,
    ignores="active_num expert_num",
)
@stands_for(TORCH_NPU, reads_values=True, only=_ROUTING, ignores="active_num expert_num")
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_expert_range: Sequence[int],
    scale: Tensor | None = None,
    quant_mode: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Sorts the tokens by their chosen experts.

    Returns a row for each choice, by expert; each choice's row, or -1; the local counts; and the
    row scales.
    """
    if quant_mode == _QUANTISE:
        x, scale = npu_dynamic_quant(x)
    first, end = active_expert_range
    choices = expert_idx.flatten().long()
    is_local = (choices >= first) & (choices < end)
    order = torch.where(is_local, choices, end).argsort(stable=True)
    counts = torch.bincount(choices[is_local] - first, minlength=end - first)
    rows, tokens = torch.where(is_local, order.argsort(), -1).int(), order // expert_idx.shape[1]
    return x[tokens], rows, counts, None if scale is None else scale[tokens]


@stands_for(TORCH_NPU, reads_values=True, only={"group_type": [0]}, ignores="split_item")
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    group_list: Tensor,
    group_list_type: int,
    scale: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    bias: Sequence[Tensor] | None = None,
    output_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Multiplies each expert's rows by its matrix.

    With 4-bit weights the device takes 8 off each input, and `bias` must make up for that.
    """
    inputs, matrices = x[0].float(), unpacked(weight[0])
    if weight[0].dtype == torch.int32:
        inputs = inputs - 8
    output = inputs.new_zeros(len(inputs), matrices.shape[2])
    for expert, rows in enumerate(
        segments(group_list.cumsum(0) if group_list_type else group_list)
    ):
        product = inputs[rows] @ matrices[expert].float()
        product = product * as_floats(scale[0][expert]) if scale else product
        product = product + bias[0][expert] if bias else product
        output[rows] = product * per_token_scale[0][rows, None] if per_token_scale else product
    return [output.to(output_dtype or x[0].dtype)]


@stands_for(CUSTOM, reads_values=True)
def grouped_matmul_swiglu_quant_weight_nz(
    *,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    bias: Tensor | None = None,
    swiglu_limit: float | None = None,
) -> tuple[Tensor, Tensor, None]:
    (product,) = npu_grouped_matmul(
        [x],
        [weight],
        group_list=group_list,
        group_list_type=0,
        scale=[weight_scale],
        per_token_scale=[x_scale],
        bias=[bias] if isinstance(bias, Tensor) else bias,
        output_dtype=torch.float32,
    )
    return *npu_dynamic_quant(clamped_swiglu(product, swiglu_limit)), None


@stands_for(CUSTOM, reads_values=True, only={"dequant_mode": [0]})
def grouped_matmul_swiglu_quant_v2(
    *,
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    group_list_type: int,
    weight_assist_matrix: Sequence[Tensor] | None = None,
    swiglu_limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    return grouped_matmul_swiglu_quant_weight_nz(
        x=x,
        weight=weight[0],
        weight_scale=weight_scale[0],
        x_scale=x_scale,
        group_list=group_list.cumsum(0) if group_list_type else group_list,
        bias=weight_assist_matrix[0] if weight_assist_matrix else None,
        swiglu_limit=swiglu_limit,
    )[:2]


@stands_for(TORCH_NPU)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor
) -> Tensor:
    """Returns the weighted sum of each token's expert outputs.

    A choice with no weight has no row of its own, and must not bring in another's NaN.
    """
    chosen = permuted_tokens[sorted_indices.long()].view(*probs.shape, -1)
    weights = probs[..., None]
    return (chosen.where(weights != 0, 0) * weights).sum(1).to(permuted_tokens.dtype)
