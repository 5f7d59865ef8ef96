"""Finds the requests' keys for the noise, in three launches where a batch lasts many steps."""

from functools import cache

import torch
from torch import Tensor

from ascend_spec.ops import noise
from ascend_spec.ops.interface import Batch

_MOST_POSITIONS = 1 << 21  # Their table takes 16 MiB.


def keys_at(batch: Batch, positions: Tensor) -> Tensor:
    """Returns the [B, N, 2] keys for [B, N] positions.

    A key is the sum of a seed's part, which the batch keeps, and a position's, which a table has.
    """
    last = batch.hints.max_position
    if batch.memo is None or last is None or last > _MOST_POSITIONS:
        seeds = batch.seeds[:, None].expand_as(positions)
        return noise.keys(seeds, positions).unflatten(0, positions.shape)
    if keys_at not in batch.memo:
        batch.memo[keys_at] = noise.keys(batch.seeds, torch.zeros_like(batch.seeds))[:, None]
    table = _by_position(last + noise.MAX_DRAFTS, positions.device)
    # Only padding can lie outside the table.
    return table[positions.clamp(0, len(table) - 1)].add_(batch.memo[keys_at])


@cache
def _by_position(last: int, device: torch.device) -> Tensor:
    """Returns what each position up to `last` adds to the key of position 0."""
    positions = torch.arange(last + 1, device="cpu")
    keys = noise.keys(torch.zeros_like(positions), positions)
    return (keys - keys[:1]).to(device)
