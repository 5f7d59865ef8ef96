"""Emulates fused attention, and the paged cache of keys and values."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ascend_spec.emulator.operators.registry import TORCH_NPU, stands_for

NO_MASK, CAUSAL, BAND = 0, 3, 4


def segments(ends: Iterable[int] | Tensor) -> Iterator[slice]:
    """Yields the slice of each request's tokens, from their cumulative counts."""
    return (slice(*bounds) for bounds in pairwise([0, *map(int, ends)]))


def read_pages(cache: Tensor, blocks: Tensor, length: int, heads: int, width: int) -> Tensor:
    """Returns one request's first `length` entries, as [length, heads, width]."""
    per_block = cache[0].numel() // (heads * width)
    used = blocks.narrow(0, 0, -(-length // per_block))  # A slice would hide too short a row.
    return cache.index_select(0, used).view(-1, heads, width)[:length]


def read_under_a_mask(cache: Tensor, blocks: Tensor, length: int, heads: int, width: int) -> Tensor:
    """Reads as a device's attention may: whole blocks, with a weight of 0 past the end.

    A stale NaN there reaches the result.
    """
    per_block = cache[0].numel() // (heads * width)
    entries = read_pages(cache, blocks, length + -length % per_block, heads, width)
    return entries[:length] + (entries[length:] * 0).sum(0, dtype=entries.dtype)


def write_pages(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    """Writes entries to their slots in the cache. A negative slot marks padding."""
    if slots.numel() < len(entries):
        raise IndexError(f"{len(entries)} entries for the cache, but {slots.numel()} slots")
    tokens = (slots.flatten() >= 0).nonzero()[:, 0]
    places = slots.flatten()[tokens].long()
    values = entries[tokens].view(len(tokens), *cache.shape[2:]).to(cache.dtype)
    cache[places // cache.shape[1], places % cache.shape[1]] = values


def visible_keys(num_queries: int, num_keys: int, sparse_mode: int) -> Tensor | None:
    """Returns the causal mask, or None for no mask. The queries are the last tokens of the keys."""
    if sparse_mode not in (NO_MASK, CAUSAL):
        raise NotImplementedError(f"the NPU emulator has no attention with {sparse_mode=}")
    if sparse_mode == NO_MASK:
        return None
    return torch.ones(num_queries, num_keys, dtype=torch.bool).tril(num_keys - num_queries)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """Computes attention. The query, key, value and result are [tokens, heads, width]."""
    q, k, v = (tensor.transpose(0, 1)[None].float() for tensor in (query, key, value))
    output = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1).to(query.dtype)


def log_total(query: Tensor, key: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """Returns the log of each softmax's total, as [tokens, heads, 1]."""
    scores = scale * query.transpose(0, 1).float() @ key.permute(1, 2, 0).float()
    return (scores if mask is None else scores.where(mask, -torch.inf)).logsumexp(-1).T[..., None]


@stands_for(TORCH_NPU, reads_values=True)
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    write_pages(key_cache, slot_indices, key)
    write_pages(value_cache, slot_indices, value)


@stands_for(TORCH_NPU, reads_values=True, only={"cache_mode": ["Norm"]})
def npu_scatter_pa_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


@stands_for(
    TORCH_NPU,
    reads_values=True,
    only={"input_layout": ["TND"], "antiquant_mode": [0]},
    ignores="atten_mask num_heads block_size",
)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths: Sequence[int],
    actual_seq_lengths_kv: Sequence[int],
    num_key_value_heads: int,
    scale: float,
    sparse_mode: int = NO_MASK,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    softmax_lse_flag: bool = False,
    pre_tokens: int = 0,
    next_tokens: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns each request's attention output, and its log-sum-exp if asked for.

    Query lengths are cumulative. Key lengths are too, unless the keys are paged. In a band a token
    sees `pre_tokens` keys before its own and `next_tokens` after it, and no earlier block is read.
    """
    width = query.shape[-1] if block_table is not None else value.shape[-1]
    if query_rope is not None and key_rope is not None:
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    output = query.new_zeros(*query.shape[:2], width)
    log_sum_exp = torch.full((*query.shape[:2], 1), -torch.inf)
    spans = zip(segments(actual_seq_lengths), segments(actual_seq_lengths_kv), strict=False)
    for request, (tokens, context) in enumerate(spans):
        if block_table is None:
            keys, values = key[context], value[context]
        else:
            per_block = key[0].numel() // (num_key_value_heads * width)
            first = context.stop - (tokens.stop - tokens.start) - pre_tokens
            skipped = max(first, 0) // per_block if sparse_mode == BAND else 0
            length = context.stop - skipped * per_block
            pages = (block_table[request, skipped:], length, num_key_value_heads, width)
            keys, values = read_under_a_mask(key, *pages), read_under_a_mask(value, *pages)
        if not (len(queries := query[tokens]) and len(keys)):
            continue
        mask: Tensor | None
        if sparse_mode == BAND:
            ages = torch.arange(len(keys))[-len(queries) :, None] - torch.arange(len(keys))
            mask = (ages <= pre_tokens) & (-ages <= next_tokens)
        else:
            mask = visible_keys(len(queries), len(keys), sparse_mode)
        output[tokens] = attend(queries, keys, values, scale, mask)
        if softmax_lse_flag:
            log_sum_exp[tokens] = log_total(queries, keys, scale, mask)
    return output, log_sum_exp


@stands_for(TORCH_NPU)
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    """Joins attention over separate sets of keys, each weighted by its softmax's total."""
    totals = torch.stack(list(lse), dim=-1)
    shares = totals.softmax(-1)[..., None, :]
    return (torch.stack(list(local_out), dim=-1) * shares).sum(-1), totals.logsumexp(-1)
