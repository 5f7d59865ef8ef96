"""Views of [rows, V] tensors by tile and by chunk of rows. The last tile may be short."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE

# Bounds the temporaries, and is large enough that launches cost little beside the work.
CHUNK_ELEMENTS = 1 << 23


def chunks(rows: int, vocab: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // max(vocab, TILE))
    return (slice(start, start + step) for start in range(0, rows, step))


def per_tile(reduce: Callable[[Tensor, int], Tensor], values: Tensor) -> Tensor:
    """[rows, V] -> [rows, tiles]."""
    rows, vocab = values.shape
    whole = vocab // TILE
    parts = []
    if whole:
        parts.append(reduce(values[:, : whole * TILE].view(rows, whole, TILE), -1))
    if vocab % TILE:
        parts.append(reduce(values[:, None, whole * TILE :], -1))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def read_tiles(values: Tensor, tiles: Tensor, fill: float) -> Tensor:
    """The entries of `tiles` [rows, n], side by side, with `fill` past the vocabulary."""
    vocab = values.shape[1]
    lanes = torch.arange(min(TILE, vocab), device=values.device)
    token_ids = (tiles[:, :, None] * TILE + lanes).flatten(1)
    if vocab % TILE == 0:
        return values.gather(1, token_ids)
    return values.gather(1, token_ids.clamp(max=vocab - 1)).masked_fill_(token_ids >= vocab, fill)


def argmax(logits: Tensor, tile_peaks: Tensor) -> Tensor:
    """The lowest id among each row's largest logits, read from one tile."""
    tile = tile_peaks.argmax(1, keepdim=True)
    return tile[:, 0] * TILE + read_tiles(logits, tile, -torch.inf).argmax(1)


def race(mass: Tensor, clocks: Tensor) -> Tensor:
    """Draw a token per row in proportion to `mass` [rows, V]; -1 where there is none."""
    if mass.shape[1] <= TILE:
        return torch.where(mass.amax(1) > 0, _first_to_ring(mass, clocks), -1)
    tile_mass = per_tile(torch.sum, mass)
    tile = _first_to_ring(tile_mass, clocks[:, TILE:])[:, None]
    lane = _first_to_ring(read_tiles(mass, tile, 0.0), clocks[:, :TILE])
    return torch.where(tile_mass.amax(1) > 0, tile[:, 0] * TILE + lane, -1)


def _first_to_ring(mass: Tensor, clocks: Tensor) -> Tensor:
    # The mask keeps an entry without mass from tying with one whose score underflowed.
    return torch.where(mass > 0, mass / clocks, -1.0).argmax(1)
