"""Emulates DeepSeek-V4.1's attention, whose layers share compressed entries and candidates."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.emulator.operators.attention import CAUSAL
from ascend_spec.emulator.operators.compressed_attention import (
    entries_at,
    npu_sparse_attn_sharedkv,
    requests_of,
)
from ascend_spec.emulator.operators.registry import CUSTOM, stands_for
from ascend_spec.emulator.operators.sparse_attention import best_of, index_scores

_MAKES_CANDIDATES, _TAKES_CANDIDATES = 1, 2


@stands_for(
    CUSTOM,
    reads_values=True,
    only={"layout_q": ["TND"], "layout_k": ["PA_BBND"], "mask_mode": [CAUSAL]},
    ignores="metadata max_seqlen_q candidate_block_length",
)
def npu_quant_lightning_indexer_v3(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    topk: int,
    quant_mode: int,
    *,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    cmp_residual_k: Tensor | None,
    block_table: Tensor,
    cmp_ratio: int,
    candidate_topk_index: Tensor | None,
    candidate_mode: int,
    candidate_topk_blocks: int,
    candidate_block_size: int,
) -> tuple[Tensor, None, Tensor, Tensor]:
    """Returns each token's best entries, its best blocks of entries, and the count of those.

    A block has the score of its best entry, and the newest block is always among the best.
    """
    picks, blocks = (
        torch.full((len(query), 1, count), -1, dtype=torch.int32)
        for count in (topk, candidate_topk_blocks)
    )
    lengths = seqused_k * cmp_ratio + (0 if cmp_residual_k is None else cmp_residual_k)
    size, heads = candidate_block_size, weights.float() * query_dequant_scale
    for request, tokens, positions in requests_of(cu_seqlens_q, lengths):
        closed = (positions[:, None] + 1) // cmp_ratio
        places = torch.arange(int(closed[-1]))
        held = block_table[request], places
        keys = entries_at(key, *held) * entries_at(key_dequant_scale, *held)
        scores, visible = index_scores(query[tokens], keys, heads[tokens]), places < closed
        if candidate_mode == _TAKES_CANDIDATES and candidate_topk_index is not None:
            visible &= (candidate_topk_index[tokens].mT == places // size).any(1)
        best = best_of(scores, visible, topk)
        picks[tokens, 0, : best.shape[1]] = best
        if candidate_mode == _MAKES_CANDIDATES and len(places):
            scores = pad(
                scores.where(visible, -torch.inf), (0, -len(keys) % size), value=-torch.inf
            )
            by_block, newest = scores.unflatten(1, (-1, size)).amax(2), (closed - 1) // size
            ids = torch.arange(by_block.shape[1])
            best = best_of(by_block.where(ids != newest, torch.inf), ids <= newest, blocks.shape[2])
            blocks[tokens, 0, : best.shape[1]] = best
    return picks, None, blocks, (blocks >= 0).sum(2, dtype=torch.int32)


@stands_for(
    CUSTOM,
    reads_values=True,
    only={
        "layout_q": ["TND"],
        "layout_kv": ["PA_BBND"],
        "ori_win_right": [0],
        "topk_value_mode": [1],
        "return_softmax_lse": [False],
    },
    # The lengths and the indices say the same.
    ignores="metadata ori_topk_length seqused_cmp_kv cmp_residual_kv ori_mask_mode cmp_mask_mode",
)
def npu_sparse_flash_mla(
    q: Tensor,
    *,
    ori_kv: Tensor,
    ori_block_table: Tensor,
    ori_sparse_indices: Tensor | None,
    ori_win_left: int,
    cmp_kv: Tensor | None,
    cmp_block_table: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    cmp_ratio: int,
    cu_seqlens_q: Tensor,
    seqused_ori_kv: Tensor,
    sinks: Tensor,
    softmax_scale: float,
) -> tuple[Tensor, None]:
    """Attends as DeepSeek-V4 does, but `ori_sparse_indices` holds positions, and not slots."""
    slots, size = None, ori_kv.shape[1]
    if ori_sparse_indices is not None:
        slots = ori_sparse_indices.long()
        for request, tokens, _ in requests_of(cu_seqlens_q, seqused_ori_kv):
            places = slots[tokens]
            held = ori_block_table[request][places // size] * size + places % size
            slots[tokens] = held.where(places >= 0, -1)
    return npu_sparse_attn_sharedkv(
        q,
        ori_kv=ori_kv,
        ori_block_table=ori_block_table,
        ori_win_left=ori_win_left,
        cu_seqlens_q=cu_seqlens_q,
        seqused_kv=seqused_ori_kv,
        sinks=sinks,
        softmax_scale=softmax_scale,
        cmp_ratio=cmp_ratio,
        ori_sparse_indices=slots,
        cmp_kv=cmp_kv,
        cmp_block_table=cmp_block_table,
        cmp_sparse_indices=cmp_sparse_indices,
    )
