"""Splits [rows, V] tensors into tiles of tokens and chunks of rows. The last tile may be short."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from ascend_spec.ops.noise import MAX_VOCAB, TILE

# Bounds the temporaries, and is large enough that launches cost little beside the work.
CHUNK_ELEMENTS = 1 << 24


def indices(count: int, device: torch.device) -> Tensor:
    """Returns `arange(count)` without a launch. The tensor is shared, so never write to it."""
    return _all_indices(device)[:count]


@cache
def _all_indices(device: torch.device) -> Tensor:
    return torch.arange(MAX_VOCAB, device="cpu").to(device)


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Returns slices of rows with about `CHUNK_ELEMENTS` entries each, at `width` entries a row."""
    step = max(1, CHUNK_ELEMENTS // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def by_chunk(work: Callable[[slice], Sequence[Tensor]], rows: int, width: int) -> Sequence[Tensor]:
    """Calls `work` on each chunk of rows, and concatenates its results."""
    first, *others = (work(chunk) for chunk in chunks(rows, width))
    return [torch.cat(parts) for parts in zip(first, *others, strict=True)] if others else first


def per_tile(reduce: Callable[[Tensor, int], Tensor], values: Tensor) -> Tensor:
    """Reduces each tile of [rows, V] to one value, and returns [rows, tiles]."""
    rows, vocab = values.shape
    whole = vocab // TILE
    parts = []
    if whole:
        parts.append(reduce(values[:, : whole * TILE].view(rows, whole, TILE), -1))
    if vocab % TILE:
        parts.append(reduce(values[:, None, whole * TILE :], -1))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def read_tiles(values: Tensor, tiles: Tensor, fill: float, rows: Tensor | None = None) -> Tensor:
    """Returns the entries of `tiles` [N, n] side by side, with `fill` past the vocabulary.

    They come from `rows` [N, 1], which are by default all.
    """
    vocab = values.shape[1]
    if rows is None:
        rows = indices(len(values), values.device)[:, None]
    if vocab % TILE == 0:
        return values.view(len(values), -1, TILE)[rows, tiles].flatten(1)
    lanes = indices(min(TILE, vocab), tiles.device)
    at = torch.add(lanes, tiles[:, :, None], alpha=TILE).flatten(1)
    return values[rows, at.clamp(max=vocab - 1)].masked_fill_(at >= vocab, fill)


def argmax(logits: Tensor, tile_maxima: Tensor) -> Tensor:
    """Returns the lowest id among each row's largest logits, as [rows]. It reads one tile a row."""
    tile = tile_maxima.argmax(1, keepdim=True)
    return read_tiles(logits, tile, -torch.inf).argmax(1).add_(tile[:, 0], alpha=TILE)
