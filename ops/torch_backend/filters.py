"""Reduces min-p, top-k and top-p to one threshold: a row keeps the logits at or above it.

A threshold keeps all tied tokens. It is found among the row's logits in descending order. For a
small top-k those come from the best tiles, and otherwise from a sort.
"""

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend.forms import aten_sum, flat_places, quotient, real
from ascend_spec.ops.torch_backend.rows import RowParams
from ascend_spec.ops.torch_backend.rules import first_true
from ascend_spec.ops.torch_backend.softmax import Softmax
from ascend_spec.ops.torch_backend.tiles import by_chunk, indices, read_tiles, shares


def small_top_k(params: RowParams, vocab: int) -> int:
    """Returns the largest top-k if `in_best_tiles` suits these rows, and otherwise 0."""
    max_top_k = params.hints.max_top_k or 0
    return max_top_k if params.top_k is not None and 4 * max_top_k * TILE <= vocab else 0


def sorts(params: RowParams, vocab: int) -> bool:
    return not ((params.top_k is None and params.top_p is None) or small_top_k(params, vocab))


def by_sort(tiled: Tensor, softmax: Softmax, params: RowParams) -> tuple[Tensor, Tensor]:
    """Returns each row's threshold and the sum of the weights that it keeps, as [rows, 1]."""
    ranked, threshold = _Ranked(tiled, softmax), None
    if params.top_k is not None:
        values = ranked.values.flatten(1)
        threshold = values.gather(1, params.last_rank.clamp(max=values.shape[1] - 1))
    threshold = _with_min_p(threshold, softmax, params)
    if params.top_p is None:
        assert threshold is not None
        first = ranked.values[:, 0, :1]  # If it is +inf, nothing less has any weight.
        return threshold, ranked.mass_from(torch.where(first == torch.inf, first, threshold))
    last = ranked.reaching(params.top_p, threshold)
    return _with_top_p(threshold, last, params), ranked.mass_from(last)


class _Ranked:
    """Holds sorted rows and their tiles' masses. Only single tiles are then weighed again."""

    def __init__(self, tiled: Tensor, softmax: Softmax) -> None:
        self._softmax, self.values = softmax, torch.empty_like(tiled)
        logits, values = tiled.flatten(1), self.values.flatten(1)
        # By shares, as a sort's unwanted indices and the weights each take more than the logits.
        for rows in shares(len(tiled), 4):
            out = values[rows], torch.empty_like(values[rows], dtype=torch.int64)
            torch.sort(logits[rows], dim=1, descending=True, out=out)
            del out
        self._masses = softmax.finite_max.new_empty(tiled.shape[:2])
        for rows in shares(len(tiled), 2):
            weights = softmax.of_rows(rows).weights(values[rows], counts_inf=False)
            aten_sum(weights.view(tiled[rows].shape), [2], out=self._masses[rows])
            del weights
        # That leaves one tile too heavy: the last with +inf, which is the one that is read again.
        self._masses.clamp_(max=TILE)

    def reaching(self, share: Tensor, least: Tensor | None) -> Tensor:
        """Returns the value at which the running mass reaches a share of that from `least` up."""
        running = self._masses.cumsum(1)
        total = running[:, -1:] if least is None else self.mass_from(least)
        excess = torch.addcmul(running, total, share, value=-1)
        # Sums in another order may leave the goal just out of reach.
        bar = real(0.0, excess.device) if least is None else excess[:, -1:].clamp(max=0)
        tile = first_true(torch.ge, excess, bar)
        near = read_tiles(self.values, tile)
        within = self._softmax.weights(near).cumsum(1)
        goal = within[:, -1:] - (excess if least is None else excess.clamp(min=0)).gather(1, tile)
        last = near.gather(1, first_true(torch.ge, within, goal))
        return last if least is None else torch.maximum(last, least)

    def mass_from(self, least: Tensor) -> Tensor:
        """Returns the sum of the weights of the values from `least` up."""
        is_whole = torch.ge(self.values[:, :, -1], least, out=torch.empty_like(self._masses))
        is_whole[:, -1].zero_()
        near = read_tiles(self.values, is_whole.argmin(1, keepdim=True))
        parts = is_whole.mul_(self._masses), self._softmax.above(least).weights(near)
        return torch.cat(parts, dim=1).sum(1, keepdim=True)


def by_min_p(softmax: Softmax, params: RowParams) -> Tensor | None:
    """Returns each row's threshold under min-p alone, or None if there is no filter."""
    return _with_min_p(None, softmax, params)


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
        total = aten_sum(tile_counts, [1], keepdim=True, dtype=torch.float32)
        counts = torch.addcmul(*params.counts_by_rank, total)
        running = counts.mul_(weight).cumsum(1)
        reached = first_true(torch.ge, running, params.top_p * running[:, -1:])
        threshold = _with_top_p(threshold, values.gather(1, reached), params)
        weight.masked_fill_(values < threshold, 0)

    # Each counted token weighs what the k-th does, and those above it more.
    least = weight.gather(1, last)
    excess = weight.sub_(least).clamp_(min=0)
    # Summed before they are scattered: a device adds in any order, and ranks must agree.
    by_tile = (excess[:, None] * (quotient(places, TILE)[:, None] == ranks[:, None])).sum(2)
    masses, at = tile_counts * least, flat_places(best_tiles, tiled.shape[1])
    masses.view(-1).index_add_(0, at.flatten(), by_tile.flatten())
    return threshold, masses


def _with_min_p(threshold: Tensor | None, softmax: Softmax, params: RowParams) -> Tensor | None:
    if params.min_p_margin is None:
        return threshold
    least = softmax.finite_max + params.min_p_margin
    return least if threshold is None else torch.maximum(least, threshold)


def _with_top_p(threshold: Tensor | None, last: Tensor, params: RowParams) -> Tensor:
    """Raises the threshold to `last`, the value at which the running mass reaches top-p."""
    others = real(-torch.inf, last.device) if threshold is None else threshold
    return torch.where(params.has_top_p, last, others)


def _count_by_tile(tiled: Tensor, least: Tensor) -> Tensor:
    """Counts the logits in each tile that reach `least`. The logits' dtype holds that exactly."""

    def count(rows: slice) -> list[Tensor]:
        part = tiled[rows]
        return [torch.ge(part, least[rows, None], out=torch.empty_like(part)).sum(2)]

    return by_chunk(count, len(tiled), tiled[0].numel())[0]
