"""Emulates DeepSeek-V4's attention: a sliding window, and compressed entries of all before it.

An entry is both key and value. Pages of other dtypes share the caches' memory, so only the entries
that a request has written may be read.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ascend_spec.emulator.operators.attention import CAUSAL, segments
from ascend_spec.emulator.operators.dense import npu_rms_norm, npu_rotary_mul
from ascend_spec.emulator.operators.registry import CANN, CUSTOM, Fixed, stands_for
from ascend_spec.emulator.operators.sparse_attention import best_of, index_scores

_WINDOW, _BLOCK_AND_OFFSET, _PLAN_SIZE = 4, 2, 1024
_UNLIMITED = [(1 << 63) - 1]
_INDEXER: Fixed = {
    **{name: ["TND"] for name in ("layout_q", "layout_query")},
    **{name: ["PA_BBND", "PA_BSND"] for name in ("layout_k", "layout_key")},
    **{name: [CAUSAL] for name in ("mask_mode", "sparse_mode")},
    **{name: [0] for name in ("query_quant_mode", "key_quant_mode", "return_value")},
    "quant_mode": [2],
    "pre_tokens": _UNLIMITED,
    "next_tokens": _UNLIMITED,
}


def entries_at(cache: Tensor, blocks: Tensor, places: Tensor) -> Tensor:
    size = cache.shape[1]
    return cache[blocks[places // size].long(), places % size].flatten(1).float()


def requests_of(starts: Tensor, lengths: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """Yields each request's index, its tokens and their positions, leaving out padding."""
    spans = zip(segments(starts[1:]), lengths.tolist(), strict=False)
    for request, (tokens, length) in enumerate(spans):
        if 0 < (count := tokens.stop - tokens.start) <= length:
            yield request, tokens, torch.arange(length - count, length)


def _closed_windows(positions: Tensor, ratio: int) -> Tensor:
    """Returns the indices of the compressed entries whose last token is among these."""
    return positions[(positions + 1) % ratio == 0] // ratio


def best_entries(
    query: Tensor,
    key: Tensor,
    key_scale: Tensor | None,
    weights: Tensor,
    starts: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    count: int,
    ratio: int,
) -> Tensor:
    """Returns [tokens, 1, count]: each token's best compressed entries, and then -1."""
    picks = torch.full((len(query), 1, count), -1, dtype=torch.int32)
    for request, tokens, positions in requests_of(starts, lengths):
        closed = (positions[:, None] + 1) // ratio
        held = (block_table[request], torch.arange(int(closed[-1])))
        keys = entries_at(key, *held) * (1 if key_scale is None else entries_at(key_scale, *held))
        best = best_of(index_scores(query[tokens], keys, weights[tokens]), held[1] < closed, count)
        picks[tokens, 0, : best.shape[1]] = best
    return picks


@stands_for(CUSTOM, only={"rotary_mode": ["interleave"]})
def inplace_partial_rotary_mul(
    x: Tensor, cos: Tensor, sin: Tensor, *, partial_slice: Sequence[int], negate_sin: bool = False
) -> None:
    part = x[..., slice(*partial_slice)]
    part.copy_(npu_rotary_mul(part, cos, -sin if negate_sin else sin, "interleave"))


@stands_for(CUSTOM, reads_values=True)
def compressor_metadata(
    rope_cos: Tensor,
    rope_sin: Tensor,
    cu_seqlens: Tensor,
    start_pos: Tensor,
    block_table: Tensor,
    block_size: int,
    slot_format: int,
    ratio: int,
    rows: int,
    num_reqs: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rotation and the slot of each entry that this step makes, and then padding.

    An entry without a block is padding too. 0.35 also takes block 0 for none; here it is written.
    """
    if slot_format != _BLOCK_AND_OFFSET:
        raise NotImplementedError(f"the NPU emulator has no compressor with {slot_format=}")
    slots = torch.tensor([-1, block_size - 1], dtype=torch.int32).repeat(rows, 1)
    cos = rope_cos.new_ones(rows, 1, 1, rope_cos.shape[-1])
    sin = torch.zeros_like(cos)
    lengths, row = start_pos[:num_reqs] + cu_seqlens.diff()[:num_reqs], 0
    for request, _, positions in requests_of(cu_seqlens, lengths):
        blocks = block_table[request].tolist()
        for window in _closed_windows(positions, ratio).tolist():
            (column, offset), place = divmod(window, block_size), window * ratio
            if column < len(blocks) and blocks[column] >= 0 and place < len(rope_cos):
                slots[row] = torch.tensor([blocks[column], offset])
                cos[row], sin[row] = rope_cos[place], rope_sin[place]
            row += 1
    return cos, sin, slots


@stands_for(CUSTOM, reads_values=True)
def compressor_metadata_out(*args: Tensor) -> None:
    """Takes the arguments of `compressor_metadata` but for `rows`, and then its three outputs."""
    *inputs, num_reqs = args[:-3]
    made = compressor_metadata(*inputs, len(args[-1]), num_reqs)  # type: ignore[arg-type, call-arg]
    for output, value in zip(args[-3:], made, strict=True):
        output.copy_(value)


@stands_for(CUSTOM, reads_values=True, only={"rotary_mode": [2], "cache_mode": [1]})
def compressor(
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state_cache: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    *,
    state_block_table: Tensor,
    cu_seqlens: Tensor,
    start_pos: Tensor,
    rope_head_dim: int,
    cmp_ratio: int,
    coff: int,
    norm_eps: float,
) -> Tensor:
    """Pools each window of `cmp_ratio` tokens into one entry, by a softmax in every channel.

    With a `coff` of 2 the window before takes part too, by the first half of its channels. The
    state cache keeps every token's value and score, for a window that a later step closes.
    """
    width, size, row = len(norm_weight), state_cache.shape[1], 0
    output = torch.zeros(len(rope_sin), width)
    for request, tokens, positions in requests_of(cu_seqlens, start_pos + cu_seqlens.diff()):
        inputs, blocks = x[tokens].float(), state_block_table[request]
        scores = inputs @ wgate.float().T + ape[positions % cmp_ratio]
        states = torch.cat([inputs @ wkv.float().T, scores], dim=1)
        first = (int(positions[0]) // cmp_ratio + 1 - coff) * cmp_ratio
        earlier = entries_at(state_cache, blocks, torch.arange(max(first, 0), int(positions[0])))
        pages = blocks[positions // size].long()
        held = pages != 0  # The null block is left alone.
        state_cache[pages[held], positions[held] % size] = states[held]
        absent = states.new_zeros(max(-first, 0), 2, coff * width)
        absent[:, 1] = -torch.inf
        count = len(_closed_windows(positions, cmp_ratio))
        known = torch.cat([absent.flatten(1), earlier, states])[: (count + coff - 1) * cmp_ratio]
        windows = known.view(count + coff - 1, cmp_ratio, 2, coff, width)
        parts = [windows[part : part + count, :, :, part] for part in range(coff)]
        values, scores = torch.cat(parts, dim=1).unbind(2)
        output[row : row + count] = (values * scores.softmax(1)).sum(1)
        row += count
    output, _ = npu_rms_norm(output, norm_weight, norm_eps)
    rotated = (width - rope_head_dim, width)
    inplace_partial_rotary_mul(output, rope_cos, rope_sin, partial_slice=rotated)
    return output.to(x.dtype)


@stands_for(CUSTOM, reads_values=True, only=_INDEXER, ignores="metadata")
def npu_vllm_quant_lightning_indexer(
    *,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    sparse_count: int,
    cmp_ratio: int,
) -> tuple[Tensor, None]:
    starts = torch.cat([actual_seq_lengths_query.new_zeros(1), actual_seq_lengths_query])
    scored = query, key, key_dequant_scale, weights.float() * query_dequant_scale
    batch = starts, actual_seq_lengths_key, block_table
    return best_entries(*scored, *batch, sparse_count, cmp_ratio), None


@stands_for(CUSTOM, reads_values=True, only=_INDEXER, ignores="metadata")
def npu_quant_lightning_indexer_v2(
    *,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    cmp_residual_k: Tensor,
    block_table: Tensor,
    topk: int,
    cmp_ratio: int,
) -> tuple[Tensor, None]:
    return npu_vllm_quant_lightning_indexer(
        query=query,
        key=key,
        weights=weights,
        query_dequant_scale=query_dequant_scale,
        key_dequant_scale=key_dequant_scale,
        actual_seq_lengths_query=cu_seqlens_q[1:],
        actual_seq_lengths_key=seqused_k * cmp_ratio + cmp_residual_k,
        block_table=block_table,
        sparse_count=topk,
        cmp_ratio=cmp_ratio,
    )


@stands_for(
    CUSTOM,
    reads_values=True,
    only={
        "layout_q": ["TND"],
        "layout_kv": ["PA_ND"],
        "ori_win_right": [0],
        "ori_mask_mode": [_WINDOW],
        "cmp_mask_mode": [CAUSAL],
    },
    ignores="metadata cu_seqlens_ori_kv cu_seqlens_cmp_kv",
)
def npu_sparse_attn_sharedkv(
    q: Tensor,
    *,
    ori_kv: Tensor,
    ori_block_table: Tensor,
    ori_win_left: int,
    cu_seqlens_q: Tensor,
    seqused_kv: Tensor,
    sinks: Tensor,
    softmax_scale: float,
    cmp_ratio: int,
    ori_sparse_indices: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
) -> tuple[Tensor, None]:
    """Attends to the window, or to the slots in `ori_sparse_indices`, and to compressed entries.

    A head's sink takes a share of the softmax, and has no value.
    """
    output = torch.zeros_like(q)
    for request, tokens, positions in requests_of(cu_seqlens_q, seqused_kv):
        if ori_sparse_indices is None:
            places = torch.arange(max(int(positions[0]) - ori_win_left, 0), int(positions[-1]) + 1)
            keys = entries_at(ori_kv, ori_block_table[request], places)
            ages = positions[:, None] - places
            visible = (ages >= 0) & (ages <= ori_win_left)
        else:
            slots = ori_sparse_indices[tokens, 0].long()
            places = slots[slots >= 0].unique()
            keys = entries_at(ori_kv, torch.arange(len(ori_kv)), places)
            visible = (slots[..., None] == places).any(1)
        if cmp_kv is not None and cmp_block_table is not None:
            closed = (positions[:, None] + 1) // cmp_ratio
            places = torch.arange(int(closed[-1]))
            picked = places < closed
            if cmp_sparse_indices is not None:
                picked &= (cmp_sparse_indices[tokens, 0, : len(places), None] == places).any(1)
            keys = torch.cat([keys, entries_at(cmp_kv, cmp_block_table[request], places)])
            visible = torch.cat([visible, picked], dim=1)
        scores = (softmax_scale * q[tokens].float() @ keys.T).where(visible[:, None], -torch.inf)
        scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], dim=2)
        output[tokens] = scores.softmax(2)[..., :-1] @ keys
    return output, None


@stands_for(CANN, "generic_block_sparse_attention_metadata", takes_anything=True)
@stands_for(CANN, "lightning_indexer_metadata", takes_anything=True)
@stands_for(CUSTOM, "npu_sparse_flash_mla_metadata", takes_anything=True)
@stands_for(CUSTOM, "npu_quant_sparse_lightning_indexer_metadata", takes_anything=True)
@stands_for(CUSTOM, "npu_sparse_attn_sharedkv_metadata", takes_anything=True)
@stands_for(CUSTOM, "npu_quant_lightning_indexer_v2_metadata", takes_anything=True)
@stands_for(CUSTOM, "npu_vllm_quant_lightning_indexer_metadata", takes_anything=True)
def plan_the_cores() -> Tensor:
    """Returns how the device would share the work among its cores, which changes no result."""
    return torch.zeros(_PLAN_SIZE, dtype=torch.int32)
