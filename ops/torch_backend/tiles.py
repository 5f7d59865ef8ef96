"""Views of [rows, V] tensors by tile and by chunk of rows. The last tile may be short."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE

# Bounds the temporaries, and is large enough that launches cost little beside the work.
CHUNK_ELEMENTS = 1 << 23
# A CPU pays little for a launch, and much for a buffer that leaves its cache or is mapped afresh.
CPU_CHUNK_ELEMENTS = 1 << 19


def suit_cpu(logits: Tensor) -> bool:
    """Whether to work as suits a CPU. The results are the same either way."""
    return logits.is_cpu


def chunks(rows: int, logits: Tensor, width: int | None = None) -> Iterator[slice]:
    """For work on `width` entries of each row; by default on all."""
    elements = CPU_CHUNK_ELEMENTS if suit_cpu(logits) else CHUNK_ELEMENTS
    step = max(1, elements // (width or logits.shape[1]))
    return (slice(start, start + step) for start in range(0, rows, step))


def by_chunk(
    work: Callable[[slice], Sequence[Tensor]], rows: int, logits: Tensor, width: int | None = None
) -> Sequence[Tensor]:
    """`work`'s results for all rows.

    Each chunk's are copied out at once. Kept until the end, they would pin the freed temporaries
    around them in a CPU's heap, which then grows with the batch.
    """
    first, *others = chunks(rows, logits, width)
    if not others:
        return work(first)
    results: list[Tensor] = []
    for chunk in (first, *others):
        parts = work(chunk)
        results = results or [part.new_empty(rows, *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[chunk] = part
    return results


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


def peaks(logits: Tensor) -> Tensor:
    """[rows, V] -> [rows, tiles] in fp32; NaN for a tile that holds one."""
    if not suit_cpu(logits):
        return per_tile(torch.amax, logits).float()
    # A CPU reduces 16-bit floats slowly, and keeps a chunk's copy in its cache.
    return by_chunk(lambda rows: [per_tile(torch.amax, logits[rows].float())], len(logits), logits)[
        0
    ]


def token_ids(tiles: Tensor, vocab: int) -> Tensor:
    """The ids in `tiles` [rows, n], side by side. Those of the last may pass the vocabulary."""
    lanes = torch.arange(min(TILE, vocab), device=tiles.device)
    return (tiles[:, :, None] * TILE + lanes).flatten(1)


def read_tiles(values: Tensor, tiles: Tensor, fill: float) -> Tensor:
    """The entries of `tiles` [rows, n], side by side, with `fill` past the vocabulary."""
    rows, vocab = values.shape
    if vocab % TILE == 0:
        owners = torch.arange(rows, device=values.device)[:, None]
        return values.view(rows, -1, TILE)[owners, tiles].flatten(1)
    at = token_ids(tiles, vocab)
    return values.gather(1, at.clamp(max=vocab - 1)).masked_fill_(at >= vocab, fill)


def argmax(logits: Tensor, tile_peaks: Tensor) -> Tensor:
    """The lowest id among each row's largest logits, read from one tile."""
    tile = tile_peaks.argmax(1, keepdim=True)
    return tile[:, 0] * TILE + read_tiles(logits, tile, -torch.inf).argmax(1)
