"""Splits [rows, V] tensors into tiles of tokens and chunks of rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.ops.noise import MAX_VOCAB, TILE

# Bounds the temporaries, and is large enough that launches cost little beside the work.
CHUNK_ELEMENTS = 1 << 24


def indices(count: int, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Returns `arange(count)` without a launch. The tensor is shared, so never write to it."""
    return _all_indices(device, dtype)[:count]


@cache
def _all_indices(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.arange(MAX_VOCAB + 1, dtype=dtype, device="cpu").to(device)


def one_hot(token_ids: Tensor, out: Tensor) -> Tensor:
    """Fills `out` [..., V] with 1 at `token_ids` [..., 1], and with 0 elsewhere."""
    # A 310P would scatter along so long an axis on its slow AI CPU.
    return torch.eq(indices(out.shape[-1], out.device, torch.int32), token_ids.int(), out=out)


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Returns slices of rows with about `CHUNK_ELEMENTS` entries each, at `width` entries a row."""
    step = max(1, CHUNK_ELEMENTS // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def by_chunk(work: Callable[[slice], Sequence[Tensor]], rows: int, width: int) -> Sequence[Tensor]:
    """Calls `work` on each chunk of rows, and concatenates its results."""
    first, *others = (work(chunk) for chunk in chunks(rows, width))
    return [torch.cat(parts) for parts in zip(first, *others, strict=True)] if others else first


def shares(rows: int, count: int) -> list[slice]:
    """Returns at most `count` slices, with an even share of the rows in each."""
    step = -(-rows // count)
    return [slice(start, start + step) for start in range(0, rows, step)]


def as_tiles(logits: Tensor) -> Tensor:
    """Returns [rows, tiles, TILE], filled up with -inf. A smaller vocabulary is one short tile."""
    vocab = logits.shape[1]
    if vocab > TILE and vocab % TILE:
        logits = pad(logits, (0, -vocab % TILE), value=-torch.inf)
    return logits.unflatten(1, (-1, min(vocab, TILE)))


def read_tiles(tiled: Tensor, tiles: Tensor) -> Tensor:
    """Returns the entries of each row's `tiles` [rows, n] side by side."""
    # With indices of unlike shapes, an NPU would do this on its slow AI CPU.
    rows = indices(len(tiled), tiled.device)[:, None].expand_as(tiles)
    return tiled[rows, tiles].flatten(1)
