"""Emulates latent attention over the keys that an indexer picks, as in DeepSeek-V3.2 and GLM-5."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ascend_spec.emulator.operators.attention import (
    CAUSAL,
    attend,
    read_pages,
    segments,
    visible_keys,
)
from ascend_spec.emulator.operators.mla import read_context
from ascend_spec.emulator.operators.registry import CUSTOM, TORCH_NPU, Fixed, stands_for

_PAGED: Fixed = {"layout_query": ["TND"], "sparse_mode": [CAUSAL]}


def _requests(ends: Tensor, lengths: Tensor) -> Iterator[tuple[int, slice, int, Tensor]]:
    """Yields each request's index, tokens, context length and causal mask, leaving out padding."""
    for request, (tokens, length) in enumerate(zip(segments(ends), lengths.tolist(), strict=False)):
        if 0 < (count := tokens.stop - tokens.start) <= length:
            mask = visible_keys(count, length, CAUSAL)
            assert mask is not None
            yield request, tokens, length, mask


def index_scores(query: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """Returns each token's score for each key. `weights` are by head."""
    by_head = (query.float() @ keys.float().T).relu()
    return (by_head * weights[..., None]).sum(1).nan_to_num()


def best_of(scores: Tensor, visible: Tensor, count: int) -> Tensor:
    """Returns the places of each token's best visible keys, and then -1."""
    scores = scores.where(visible, -torch.inf)
    # A stable order gives a token the same keys in any batch, although relu makes many ties.
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    return best.where(visible.gather(1, best), -1)


@stands_for(CUSTOM, "npu_scatter_nd_update_sk", reads_values=True)
@stands_for(CUSTOM, "npu_scatter_nd_update_v2", reads_values=True)
@stands_for(TORCH_NPU, reads_values=True)
def npu_scatter_nd_update_(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Writes `updates` into `x` at `indices`. Rows that point ahead of `x` are padding."""
    rows = (indices[:, 0] >= 0).nonzero()[:, 0]
    if (indices[rows] < 0).any():
        raise IndexError("a negative offset would write into the block before")
    values = updates[rows].view(len(rows), *x.shape[indices.shape[1] :])
    return x.index_put_(tuple(indices[rows].long().T), values)


@stands_for(CUSTOM, reads_values=True, only={**_PAGED, "layout_key": ["PA_BSND"]})
@stands_for(TORCH_NPU, reads_values=True, only={**_PAGED, "layout_key": ["PA_BSND"]})
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    sparse_count: int,
) -> tuple[Tensor, None]:
    """Returns [tokens, 1, sparse_count]: the places of each token's best keys, then -1."""
    picks = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    for request, tokens, length, causal in _requests(*lengths):
        keys = read_pages(key, block_table[request], length, 1, key.shape[-1])[:, 0]
        best = best_of(index_scores(query[tokens], keys, weights[tokens]), causal, sparse_count)
        picks[tokens, 0, : best.shape[1]] = best
    return picks, None


@stands_for(
    CUSTOM,
    reads_values=True,
    only={
        **_PAGED,
        "layout_kv": ["PA_BSND"],
        "sparse_block_size": [1],
        "attention_mode": [2],
        "return_softmax_lse": [False],
    },
    ignores="value",
)
def npu_sparse_flash_attention(
    *,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
) -> tuple[Tensor, None, None]:
    if query_rope is None or key_rope is None:  # GLM-5-Next rotates nothing.
        query_rope, key_rope = query[..., :1] * 0, torch.zeros_like(key[..., :1])
    output, queries = torch.zeros_like(query), torch.cat([query, query_rope], dim=-1)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_kv)
    for request, tokens, length, causal in _requests(*lengths):
        places = sparse_indices[tokens, 0].long()
        places = places.where((places >= 0) & (places < length), length)
        picked = causal.new_zeros(len(places), length + 1).scatter_(1, places, True)[:, :length]
        context = read_context(key, key_rope, block_table[request], length)
        output[tokens] = attend(queries[tokens], *context, scale_value, picked & causal)
    return output, None, None
