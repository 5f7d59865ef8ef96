"""Emulates attention over chosen blocks of tokens, as in Qwen4 and MiniMax-M3, and their indexers.

GLM-5-Next's indexer is here too: it scores pooled keys, and picks all tokens of the best pools.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from ascend_spec.emulator.operators.attention import CAUSAL, attend, read_pages, read_under_a_mask
from ascend_spec.emulator.operators.compressed_attention import best_entries, requests_of
from ascend_spec.emulator.operators.registry import CANN, Fixed, stands_for

_PAGED: Fixed = {"layout_q": ["TND"], "layout_k": ["PA_BBND"], "mask_mode": [CAUSAL]}
_SCORE_ALIGNMENT = 16


@stands_for(
    CANN,
    reads_values=True,
    only={
        **{name: [0] for name in ("quant_mode", "dst_type_max", "return_softmax_lse")},
        **{name: [-1] for name in ("win_left", "win_right")},
        "layout_q": ["TND"],
        "layout_sparse_pattern": [4],
        "mask_mode": [1],  # Causal.
    },
    ignores="metadata softmax_precision is_consistent_topk",
)
def generic_block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sparse_block_idx: Tensor,  # [KV heads, tokens, blocks]
    sparse_block_count: Tensor,
    block_shape: Sequence[int],
    *,
    cu_seqlens_q: Tensor,
    seqused_kv: Tensor,
    block_table: Tensor,
    layout_kv: str,
    softmax_scale: float,
    residual_block_mode: int = 0,
) -> tuple[Tensor, None]:
    """With `residual_block_mode`, a token also sees the block that it leaves unfinished."""
    if layout_kv == "PA_BNBD":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    output, size, (heads, width) = torch.zeros_like(q), block_shape[1], k.shape[2:]
    for request, tokens, positions in requests_of(cu_seqlens_q, seqused_kv):
        places, chosen = torch.arange(int(positions[-1]) + 1), sparse_block_idx[:, tokens]
        is_counted = torch.arange(chosen.shape[2]) < sparse_block_count[:, tokens, None]
        visible = (chosen.where(is_counted, -1)[..., None] == places // size).any(2)
        if residual_block_mode:
            visible |= places // size == (positions[:, None] + 1) // size
        visible = (visible & (places <= positions[:, None])).repeat_interleave(
            q.shape[1] // heads, 0
        )
        pages = (block_table[request], len(places), heads, width)
        context = read_under_a_mask(k, *pages), read_under_a_mask(v, *pages)
        output[tokens] = attend(q[tokens], *context, softmax_scale, visible)
    return output, None


@stands_for(CANN, reads_values=True, only={**_PAGED, "return_value": [0]}, ignores="metadata")
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    topk: int,
    *,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    cmp_residual_k: Tensor,
    cmp_ratio: int,
) -> tuple[Tensor, None]:
    batch = cu_seqlens_q, seqused_k * cmp_ratio + cmp_residual_k, block_table
    return best_entries(query, key, None, weights, *batch, topk, cmp_ratio), None


@stands_for(
    CANN,
    reads_values=True,
    only={"layout_key": ["BBND"], "sparse_mode": [CAUSAL], "init_blocks": [0], "local_blocks": [0]},
    ignores="atten_mask",
)
def msa_index_score(
    query: Tensor,
    key: Tensor,
    start_loc: Tensor,
    *,
    block_table: Tensor,
    actual_seq_qlen: Tensor,
    actual_seq_klen: Tensor,
) -> Tensor:
    """Returns [heads, tokens, blocks]: the best score among each block's visible keys."""
    size, blocks = key.shape[1], block_table.shape[1] + -block_table.shape[1] % _SCORE_ALIGNMENT
    best = torch.full((query.shape[1], len(query), blocks), -torch.inf)
    for request, tokens, positions in requests_of(actual_seq_qlen, actual_seq_klen):
        keys = read_pages(key, block_table[request], int(positions[-1]) + 1, 1, key.shape[-1])
        scores = query[tokens].transpose(0, 1).float() @ keys[:, 0].float().T
        scores = scores.where(torch.arange(len(keys)) <= positions[:, None], -torch.inf)
        scores = pad(scores, (0, -len(keys) % size), value=-torch.inf).unflatten(2, (-1, size))
        best[:, tokens, : scores.shape[2]] = scores.amax(3)
    return best


@stands_for(CANN, reads_values=True)
def key_pool(
    hidden_states: Tensor,
    wk: Tensor,
    gate_weight: Tensor,
    ape: Tensor,
    state_cache: Tensor,  # [pools, cmp_ratio, a key and its gate]
    cache_block_table: Tensor,
    start_pos: Tensor,
    *,
    norm_weight: Tensor,
    norm_bias: Tensor,
    cu_seqlens: Tensor,
    cmp_ratio: int,
    norm_eps: float,
) -> Tensor:
    """Returns the pools that this step closes, in order, and stores the tokens of an open one."""
    x, width, row = hidden_states.float(), len(wk), 0
    keys = layer_norm(x @ wk.float().T, [width], norm_weight.float(), norm_bias.float(), norm_eps)
    states = torch.cat([keys, x @ gate_weight.float().T], dim=1)
    pooled = x.new_zeros(min(len(x), len(x) // cmp_ratio + len(start_pos)), width)
    for request, tokens, positions in requests_of(cu_seqlens, start_pos + cu_seqlens.diff()):
        first, held = divmod(int(positions[0]), cmp_ratio)
        pages = cache_block_table[request, first:]
        known = torch.cat([state_cache[pages[0], :held], states[tokens]])
        count, left = divmod(len(known), cmp_ratio)
        closed, unclosed = known.tensor_split([count * cmp_ratio])
        values, gates = closed.view(count, cmp_ratio, 2, width).unbind(2)
        pooled[row : row + count] = (values * (gates + ape).softmax(1)).sum(1)
        if left:
            state_cache[pages[count], :left] = unclosed
        row += count
    return pooled.to(hidden_states.dtype)


@stands_for(CANN, reads_values=True, only=_PAGED)
def pool_key_indexer(
    query: Tensor,
    pool_key: Tensor,
    weights: Tensor,
    pool_tail_k: Tensor,
    *,
    actual_seq_q: Tensor,
    actual_seq_k: Tensor,
    block_table: Tensor,
    topk: int,
    pool_size: int,
) -> tuple[Tensor, None]:
    """Returns the tokens of each token's best pools, then -1. The host adds the open pool's."""
    batch = pad(actual_seq_q, (1, 0)), actual_seq_k * pool_size + pool_tail_k, block_table
    pools = best_entries(query, pool_key, None, weights, *batch, topk // pool_size, pool_size).mT
    places = (pools * pool_size + torch.arange(pool_size)).where(pools >= 0, -1)
    return pad(places.flatten(1), (0, pool_size - 1), value=-1).int(), None
