"""Replaces the kernels that lay out a step's inputs, which are compiled or slow to interpret."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_spec.emulator.operators.dense import _npu_rotary_embedding
from ascend_spec.emulator.operators.registry import CUSTOM, stands_for

NO_SLOT = -1
_PAST_ANY_CACHE = torch.iinfo(torch.int32).max


class Launchable:
    """Takes the place of a Triton kernel, which is launched as `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._function


def _share(positions: Tensor, ranks: int, rank: int, run: int) -> tuple[Tensor, Tensor]:
    """Returns the tokens' places where `ranks` take turns of `run`, and which of them are ours."""
    return positions // (run * ranks) * run + positions % run, positions // run % ranks == rank


def map_slots(
    num_tokens: int,
    max_num_tokens: int,
    query_start_loc: Tensor,
    positions: Tensor,
    block_table: Tensor,
    block_table_stride: int,
    block_size: int,
    slot_mapping: Tensor,
    **constants: Any,
) -> None:
    if constants.get("IS_CIRCULAR"):
        raise NotImplementedError("the NPU emulator has no slot mapping for a circular cache")
    requests = torch.repeat_interleave(query_start_loc.diff().long())
    names = ("TOTAL_CP_WORLD_SIZE", "TOTAL_CP_RANK", "CP_KV_CACHE_INTERLEAVE_SIZE")
    places, ours = _share(positions[: len(requests)].long(), *(constants[name] for name in names))
    entries, last = requests * block_table_stride + places // block_size, block_table.numel() - 1
    slots = block_table.flatten()[entries.clamp(max=last)] * block_size + places % block_size
    # 0.23 reads past the table for DeepSeek-V4's compressed groups, so only a use of that raises.
    slot_mapping[: len(requests)] = slots.where(entries <= last, _PAST_ANY_CACHE).where(
        ours, NO_SLOT
    )
    slot_mapping[num_tokens:max_num_tokens] = constants["PAD_ID"]


def lay_out_dflash_inputs(
    *,
    batch_size: int,
    num_query_per_req: int,
    total_input_tokens: int,
    block_size: int,
    parallel_drafting_token_id: int,
    **pointers: Any,
) -> None:
    """Lays out the inputs of DFlash and DSpark.

    The target's tokens become context. A request's queries are its next token and masks. Each mask
    gives a draft, and under `SAMPLE_FROM_ANCHOR` so does that token.
    """
    given = {name.removesuffix("_ptr"): value for name, value in pointers.items()}
    context, size, width = slice(total_input_tokens), batch_size, num_query_per_req
    given["out_context_positions"][context] = given["target_positions"][context]
    given["out_context_slot_mapping"][context] = given["context_slot_mapping"][context]

    def queries(name: str) -> Tensor:
        return given[f"out_{name}"][: size * width].view(size, width)

    rejected = given["num_rejected_tokens"] if given["HAS_NUM_REJECTED"] else 0
    offsets, first = torch.arange(width), 0 if given.get("SAMPLE_FROM_ANCHOR") else 1
    last_kept = given["query_start_loc"][1 : size + 1] - 1 - rejected
    queries("query_positions").copy_(given["target_positions"][last_kept, None] + 1 + offsets)
    places = (given["seq_lens"][:size] - rejected)[:, None] + offsets
    blocks = given["block_table"][:size].gather(1, places // block_size)
    queries("query_slot_mapping").copy_(blocks * block_size + places % block_size)
    queries("input_ids")[:, 0] = given["next_token_ids"][:size]
    queries("input_ids")[:, 1:] = parallel_drafting_token_id
    drafting = torch.arange(size * width).view(size, width)[:, first:].flatten()
    given["out_token_indices"][: len(drafting)] = drafting


@stands_for(CUSTOM, "npu_copy_and_expand_eagle_inputs")
def copy_and_expand_eagle_inputs(
    token_ids: Tensor,
    positions: Tensor,
    next_token_ids: Tensor,
    query_start_loc: Tensor,
    query_end_loc: Tensor,
    padding_token_id: int,
    parallel_token_id: int,
    extra_slots: int,
    shift: bool,
    total: int,
) -> tuple[Tensor, ...]:
    """Lays out each request as: kept tokens, the next token, parallel slots, rejected padding."""
    out_ids = torch.full((total,), padding_token_id, dtype=torch.int32)
    out_positions, rejected, masked = (torch.zeros_like(out_ids) for _ in range(3))
    sampled: list[int] = []
    hidden_rows: list[int] = []
    cursor = 0
    bounds = query_start_loc.tolist()
    for request, next_token in enumerate(next_token_ids.tolist()):
        start, end = bounds[request : request + 2]
        kept_end = int(query_end_loc[request]) + 1
        new = cursor + kept_end - start - shift
        padding = new + extra_slots
        out_ids[cursor:new] = token_ids[start + shift : kept_end]
        out_ids[new] = next_token
        out_ids[new + 1 : padding] = parallel_token_id
        masked[new + 1 : padding] = 1
        out_positions[cursor:padding] = positions[start] + torch.arange(padding - cursor)
        sampled += range(new, padding)
        hidden_rows += range(cursor, cursor + end - start)
        cursor = padding + end - kept_end
        rejected[padding:cursor] = 1
    indices = (torch.tensor(rows, dtype=torch.int32) for rows in (sampled, hidden_rows))
    return out_ids, out_positions, rejected, masked, *indices


def rotate(
    query: Tensor,
    key: Tensor,
    *,
    cos_sin_cache: Tensor,
    positions: Tensor,
    rope_dim: int,
    is_neox_style: bool,
    out_dtype: None,
) -> tuple[Tensor, Tensor]:
    """Rotates a contiguous tensor in place, and of any other a copy."""
    query, key = query.contiguous(), key.contiguous()
    rotated = (query[..., :rope_dim], key[..., :rope_dim])
    _npu_rotary_embedding(positions, *rotated, rope_dim, cos_sin_cache, is_neox_style)
    return query, key


def compute_slot_mappings(
    tables: Any,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    """Returns each token's cache slot in each group of layers. Past its row, that is in block 0."""
    mappings = tables.slot_mappings if out is None else out
    owners = idx_mapping.long().repeat_interleave(
        query_start_loc[: len(idx_mapping) + 1].diff().long()
    )
    positions = positions[: len(owners)].long()
    mappings.fill_(NO_SLOT)
    for group, table in enumerate(tables.block_tables):
        if tables.slot_mapping_enabled[group]:
            ranks, rank = (tables.cp_size, tables.cp_rank) if tables.dcp_sharded[group] else (1, 0)
            places, ours = _share(positions, ranks, rank, tables.cp_interleave)
            size, last = tables.block_sizes_tensor[group], table.gpu.shape[1] - 1
            columns = places // size
            blocks = table.gpu[owners, columns.clamp(max=last)].where(columns <= last, 0)
            slots = blocks * size + places % size
            mappings[group, : len(owners)] = slots.where(ours & (owners >= 0), NO_SLOT)
    return mappings[:, :num_tokens_padded]
