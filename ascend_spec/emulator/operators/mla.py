"""Emulates multi-head latent attention, whose cache holds a latent and a rotary part a token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_spec.emulator.operators.attention import (
    attend,
    log_total,
    read_pages,
    read_under_a_mask,
    segments,
    visible_keys,
    write_pages,
)
from ascend_spec.emulator.operators.dense import npu_interleave_rope, npu_rms_norm
from ascend_spec.emulator.operators.registry import ATB, TORCH_NPU, stands_for


def read_context(
    latent_cache: Tensor, rope_cache: Tensor, blocks: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """Returns a request's keys, and its values, which are their latent part."""
    latent = read_under_a_mask(latent_cache, blocks, length, 1, latent_cache.shape[-1])
    rope = read_under_a_mask(rope_cache, blocks, length, 1, rope_cache.shape[-1])
    return torch.cat([latent, rope], dim=-1), latent


@stands_for(TORCH_NPU, reads_values=True, only={"cache_mode": ["PA"]})
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float,
    is_output_kv: bool = False,
) -> tuple[Tensor, ...]:
    latent, rope = kv.tensor_split([len(gamma)], dim=-1)
    latent, rope = npu_rms_norm(latent, gamma, epsilon)[0], npu_interleave_rope(rope, cos, sin)
    write_pages(ckv_cache, index, latent)
    write_pages(k_cache, index, rope)
    if not is_output_kv:  # The device leaves these two unwritten.
        rope, latent = torch.full_like(rope, torch.nan), torch.full_like(latent, torch.nan)
    return k_cache, ckv_cache, rope, latent


@stands_for(TORCH_NPU, reads_values=True)
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor,
) -> None:
    """Copies a chunk of each request's context out of the cache, from the start of a block."""
    for request, rows in enumerate(segments(seq_lens.cumsum(0))):
        first = int(seq_offset[request]) // key_cache.shape[1]
        pages = (block_tables[request, first:], rows.stop - rows.start, 1)
        for cache, out in ((key_cache, key), (value_cache, value)):
            out[rows] = read_pages(cache, *pages, cache.shape[-1])


@stands_for(ATB, reads_values=True)
def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    *,
    seq_starts: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    caches = (key_cache, value_cache, block_tables, seq_lens)
    npu_gather_pa_kv_cache(*caches, key, value, seq_offset=seq_starts)


@stands_for(
    TORCH_NPU,
    reads_values=True,
    only={"num_key_value_heads": [1]},
    ignores="num_query_heads block_size",
)
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor,
    key_rope: Tensor,
    actual_seq_kvlen: Sequence[int],
    softmax_scale: float,
    input_layout: str,
    actual_seq_qlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    block_table: Tensor | None = None,
    atten_mask: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes latent attention for decoding.

    Without `actual_seq_qlen` a request has one token, and without `block_table` its keys are
    those tokens' own. The layouts with two parts give an output with heads first.
    """
    has_its_own_mask = atten_mask is not None and not sparse_mode and return_softmax_lse
    if input_layout not in ("TND", "BNSD", "TND_NTD", "BNSD_NBSD") or has_its_own_mask:
        raise NotImplementedError(f"the NPU emulator has no latent attention with {input_layout=}")
    queries = torch.cat([query, query_rope], dim=-1).flatten(1, -2)
    ends = range(1, len(queries) + 1) if actual_seq_qlen is None else actual_seq_qlen
    if ends[-1] != len(queries) or len(ends) != len(actual_seq_kvlen):
        raise ValueError(f"{len(queries)} tokens, query ends {ends}, lengths {actual_seq_kvlen}")
    output = queries.new_zeros(*queries.shape[:2], value.shape[-1])
    totals = torch.full((*queries.shape[:2], 1), -torch.inf)
    for request, tokens in enumerate(segments(ends)):
        own, length = queries[tokens], int(actual_seq_kvlen[request])
        if not len(own) or length < (len(own) if sparse_mode else 1):
            continue  # The request is padding, or another rank holds all its keys.
        if block_table is None:
            keys, values = torch.cat([key, key_rope], dim=-1)[tokens], value[tokens]
        else:
            keys, values = read_context(key, key_rope, block_table[request], length)
        mask = visible_keys(len(own), len(keys), sparse_mode)
        output[tokens] = attend(own, keys, values, softmax_scale, mask)
        if return_softmax_lse:
            totals[tokens] = log_total(own, keys, softmax_scale, mask)
    output = output.transpose(0, 1).contiguous() if "_" in input_layout else output
    return (output.unsqueeze(2), totals.unsqueeze(2)) if query.ndim == 4 else (output, totals)
