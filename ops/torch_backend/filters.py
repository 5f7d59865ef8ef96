"""Reduces min-p, top-k and top-p to one threshold: a row keeps the logits at or above it.

A threshold keeps all tied tokens. It is found among the row's logits in descending order. For a
small top-k those come from the best tiles, and otherwise from a sort.
"""

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend.forms import quotient
from ascend_spec.ops.torch_backend.rows import RowParams
from ascend_spec.ops.torch_backend.rules import first_true
from ascend_spec.ops.torch_backend.softmax import Softmax
from ascend_spec.ops.torch_backend.tiles import by_chunk, indices, read_tiles


def small_top_k(params: RowParams, vocab: int) -> int:
    """Returns the largest top-k if `in_best_tiles` suits these rows, and otherwise 0."""
    max_top_k = params.hints.max_top_k or 0
    return max_top_k if params.top_k is not None and 4 * max_top_k * TILE <= vocab else 0


def by_sort(logits: Tensor, softmax: Softmax, params: RowParams) -> Tensor | None:
    """Returns each row's threshold as [rows, 1], or None if there is no filter."""
    if params.top_k is None and params.top_p is None:
        return _with_min_p(None, softmax, params)
    values, kth = logits.sort(dim=1, descending=True).values, None
    if params.top_k is not None:
        kth = values.gather(1, params.last_rank.clamp(max=values.shape[1] - 1))
    threshold = _with_min_p(kth, softmax, params)
    if params.top_p is None:
        return threshold
    return _with_top_p(threshold, values, softmax.above(threshold).weights(values), params)


def in_best_tiles(
    tiled: Tensor, tile_maxima: Tensor, softmax: Softmax, params: RowParams
) -> tuple[Tensor, Tensor]:
    """Returns each row's threshold, and the mass that it keeps in each tile.

    The k largest logits lie in the k tiles with the largest maxima.
    """
    max_top_k = params.hints.max_top_k
    assert max_top_k
    best_tiles = tile_maxima.topk(max_top_k, dim=1, sorted=False).indices
    values, places = read_tiles(tiled, best_tiles).topk(max_top_k, dim=1)
    last, ranks = params.last_rank, indices(max_top_k, tiled.device, torch.int32)
    kth = values.gather(1, last)
    tile_counts = _count_by_tile(tiled, kth)  # Tokens tied with the k-th may lie in any tile.
    threshold = _with_min_p(kth, softmax, params)
    assert threshold is not None
    weight = softmax.above(None if params.min_p is None else threshold).weights(values)
    if params.top_p is not None:
        total = tile_counts.sum(1, keepdim=True, dtype=torch.float32)
        counts = torch.addcmul(*params.counts_by_rank, total)
        threshold = _with_top_p(threshold, values, counts.mul_(weight), params)
        weight.masked_fill_(values < threshold, 0)

    # Each counted token weighs what the k-th does, and those above it more.
    least = weight.gather(1, last)
    excess = weight.sub_(least).clamp_(min=0)
    # Summed before they are scattered: a device adds in any order, and ranks must agree.
    by_tile = (excess[:, None] * (quotient(places, TILE)[:, None] == ranks[:, None])).sum(2)
    return threshold, (tile_counts * least).scatter_add_(1, best_tiles, by_tile)


def _with_min_p(threshold: Tensor | None, softmax: Softmax, params: RowParams) -> Tensor | None:
    if params.min_p_margin is None:
        return threshold
    least = softmax.finite_max + params.min_p_margin
    return least if threshold is None else torch.maximum(least, threshold)


def _with_top_p(
    threshold: Tensor | None, values: Tensor, masses: Tensor, params: RowParams
) -> Tensor:
    """Raises the threshold to the first value at which the running mass reaches top-p."""
    assert params.top_p is not None
    running = masses.cumsum(1)
    last = values.gather(1, first_true(torch.ge, running, params.top_p * running[:, -1:]))
    return torch.where(params.has_top_p, last, -torch.inf if threshold is None else threshold)


def _count_by_tile(tiled: Tensor, least: Tensor) -> Tensor:
    """Counts the logits in each tile that reach `least`. The logits' dtype holds that exactly."""

    def count(rows: slice) -> list[Tensor]:
        part = tiled[rows]
        return [torch.ge(part, least[rows, None], out=torch.empty_like(part)).sum(2)]

    return by_chunk(count, len(tiled), tiled[0].numel())[0]
