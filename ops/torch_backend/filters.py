"""Reduces min-p, top-k and top-p to one threshold: a row keeps the logits at or above it.

A threshold keeps all tied tokens. It is found on the row's levels: logit values in descending
order, each with the number of tokens that have it. The levels come from the best tiles, a sort or a
histogram, whichever suits the row. Long fp32 rows have too many levels to list, and go to
`radix.py`. Every `max_logit` here is finite.
"""

from functools import cache

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import radix
from ascend_spec.ops.torch_backend.rows import RowParams, weights
from ascend_spec.ops.torch_backend.tiles import by_chunk, indices, per_tile, read_tiles

_PATTERNS = 1 << 16
_HISTOGRAM_FROM_VOCAB = 1 << 13


def apply(
    logits: Tensor, tile_maxima: Tensor, max_logit: Tensor, params: RowParams
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each row's threshold and sum_exp, as [rows, 1], and the kept mass of each tile.

    The last is None if finding the threshold did not give it.
    """
    (count, vocab), max_top_k = logits.shape, params.hints.max_top_k

    def in_best_tiles(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        return _apply_in_best_tiles(logits[rows], tile_maxima[rows], max_logit[rows], params[rows])

    def on_all_levels(rows: slice) -> tuple[Tensor, Tensor]:
        (values, counts), top_k, kth = _all_levels(logits[rows]), params[rows].top_k, None
        if top_k is not None:
            kth = _level_reaching(values, counts, top_k.clamp(max=vocab).float())
        return _threshold_and_sum_exp(values, counts, kth, max_logit[rows], params[rows])

    def by_radix(rows: slice) -> list[Tensor]:
        return [_radix_threshold(logits[rows], max_logit[rows], params[rows])]

    def kept_masses(rows: slice) -> list[Tensor]:
        least = threshold[rows] if params.filtered else None
        weight = weights(logits[rows], max_logit[rows], params.temperature[rows], least)
        return [per_tile(torch.sum, weight)]

    if params.top_k is None and params.top_p is None:
        threshold = _min_p_threshold(max_logit, params)
    elif params.top_k is not None and max_top_k and 4 * max_top_k <= tile_maxima.shape[1]:
        width = max_top_k * max(max_top_k, TILE)
        threshold, sum_exp, masses = by_chunk(in_best_tiles, count, width)
        return threshold, sum_exp, masses
    elif vocab < _HISTOGRAM_FROM_VOCAB or logits.element_size() == 2:
        width = vocab if vocab < _HISTOGRAM_FROM_VOCAB else max(vocab, 2 * _PATTERNS)
        threshold, sum_exp = by_chunk(on_all_levels, count, width)
        return threshold, sum_exp, None
    else:
        (threshold,) = by_chunk(by_radix, count, 4 * max(vocab, radix.BINS))
    (masses,) = by_chunk(kept_masses, count, vocab)
    return threshold, masses.sum(1, keepdim=True), masses


def _min_p_threshold(max_logit: Tensor, params: RowParams) -> Tensor:
    if params.min_p is None:
        return torch.full_like(max_logit, -torch.inf)
    return max_logit + params.temperature * params.min_p.log()


def _radix_threshold(logits: Tensor, max_logit: Tensor, params: RowParams) -> Tensor:
    threshold = _min_p_threshold(max_logit, params)
    if params.top_k is not None:
        kth = radix.kth_largest(logits, params.top_k)
        threshold = torch.where(params.top_k > 0, torch.maximum(threshold, kth), threshold)
    if params.top_p is not None:
        weight = weights(logits, max_logit, params.temperature, threshold)
        last = radix.top_p_threshold(logits, weight, params.top_p)
        threshold = torch.where(params.top_p < 1, torch.maximum(threshold, last), threshold)
    return threshold


def _threshold_and_sum_exp(
    values: Tensor, counts: Tensor, kth: Tensor | None, max_logit: Tensor, params: RowParams
) -> tuple[Tensor, Tensor]:
    threshold = _min_p_threshold(max_logit, params)
    if params.top_k is not None and kth is not None:
        threshold = torch.where(params.top_k > 0, torch.maximum(threshold, kth), threshold)
    mass = weights(values, max_logit, params.temperature, threshold).mul_(counts)
    if params.top_p is not None:
        last = _level_reaching(values, mass, params.top_p * mass.sum(1, keepdim=True))
        threshold = torch.where(params.top_p < 1, torch.maximum(threshold, last), threshold)
        mass.mul_(torch.ge(values, threshold, out=counts))
    return threshold, mass.sum(1, keepdim=True)


def _level_reaching(values: Tensor, amounts: Tensor, goal: Tensor) -> Tensor:
    """Returns the first value at which the running sum of `amounts` reaches `goal`."""
    level = torch.searchsorted(amounts.cumsum(1), goal)
    return values.gather(1, level.clamp_(max=values.shape[1] - 1))


def _apply_in_best_tiles(
    logits: Tensor, tile_maxima: Tensor, max_logit: Tensor, params: RowParams
) -> tuple[Tensor, Tensor, Tensor]:
    """Does `apply` for a small top-k, whose logits lie in the k tiles with the largest maxima."""
    top_k, max_top_k = params.top_k, params.hints.max_top_k
    assert top_k is not None
    assert max_top_k
    best_tiles = tile_maxima.topk(max_top_k, dim=1, sorted=False).indices
    values, places = read_tiles(logits, best_tiles, -torch.inf).topk(max_top_k, dim=1)
    values = values.float()
    last = (top_k.long() - 1).clamp_(0, max_top_k - 1)
    kth = values.gather(1, last)
    tile_counts = _count_by_tile(logits, kth)  # Tokens tied with the k-th may lie in any tile.
    ranks = indices(max_top_k, logits.device)
    counts = (ranks < last).float()
    counts.scatter_(1, last, tile_counts.sum(1, keepdim=True) - last)
    threshold, sum_exp = _threshold_and_sum_exp(values, counts, kth, max_logit, params)

    # Each counted token weighs what the k-th does, and those above it more.
    weight = weights(values, max_logit, params.temperature, threshold)
    least = weight.gather(1, last)
    excess = weight.sub_(least).clamp_(min=0)
    # Summed before they are scattered: a device adds in any order, and ranks must agree.
    in_tile = (places // TILE)[:, None] == ranks[:, None]
    by_tile = torch.where(in_tile, excess[:, None], 0.0).sum(2)
    return threshold, sum_exp, tile_counts.mul_(least).scatter_add_(1, best_tiles, by_tile)


def _count_by_tile(logits: Tensor, least: Tensor) -> Tensor:
    """Counts the logits in each tile that reach `least`. The logits' dtype holds that exactly."""
    least = least.to(logits.dtype)

    def count(rows: slice) -> list[Tensor]:
        reaching = torch.ge(logits[rows], least[rows], out=torch.empty_like(logits[rows]))
        return [per_tile(torch.sum, reaching)]

    return by_chunk(count, *logits.shape)[0].float()


def _all_levels(logits: Tensor) -> tuple[Tensor, Tensor]:
    if logits.shape[1] >= _HISTOGRAM_FROM_VOCAB:
        return _levels_from_histogram(logits)
    values = logits.float().sort(dim=1, descending=True).values
    return values, torch.ones_like(values)


def _levels_from_histogram(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the levels of 16-bit rows and their counts, from a histogram of the bit patterns.

    Whole counts add up alike in any order, so tensor-parallel ranks agree.
    """
    bins = logits.view(torch.int16).long().add_(_PATTERNS // 2)
    counts = torch.zeros(len(logits), _PATTERNS, dtype=torch.int32, device=logits.device)
    counts.scatter_add_(1, bins, counts.new_ones(()).expand(bins.shape))
    values = _descending_values(logits.dtype, logits.device)
    return values.expand(len(logits), -1), _descending(counts).float()


def _descending(by_pattern: Tensor) -> Tensor:
    """Reorders entries from ascending int16 pattern to descending float value.

    The patterns of negative floats come first, and in both halves the magnitude rises.
    """
    negative, positive = by_pattern.chunk(2, dim=-1)
    return torch.cat([positive.flip(-1), negative], dim=-1)


@cache
def _descending_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = torch.arange(-_PATTERNS // 2, _PATTERNS // 2, device="cpu").to(torch.int16)
    values = _descending(bits.view(dtype).float())
    # A row with NaN fails anyway; the NaN bins must not spoil the sums of the others.
    return values.masked_fill_(values.isnan(), -torch.inf).to(device)
