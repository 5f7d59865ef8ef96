"""Reduces each row of logits to its statistics, and draws from it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import filters
from ascend_spec.ops.torch_backend.forms import flat_places, quotient, real, store
from ascend_spec.ops.torch_backend.rows import RowParams
from ascend_spec.ops.torch_backend.softmax import Softmax
from ascend_spec.ops.torch_backend.tiles import as_tiles, by_chunk, indices, read_tiles

# The weight left to a rejected draft. It is drawn only if rounding alone has rejected it.
TRACE = 2.0**-100

WeightsIn = Callable[[Tensor], Tensor]  # From a tile of each row to its tokens' weights.


class RowStats(NamedTuple):
    """Holds [rows, 1] columns. One that was not asked for is None."""

    max_logit: Tensor  # NaN for a row that holds one.
    finite_max: Tensor
    sum_exp: Tensor
    threshold: Tensor | None = None
    token: Tensor | None = None
    p_of_draft: Tensor | None = None

    def summaries(self) -> Tensor:
        """Returns [rows, 3], as in `DraftDistributions`."""
        threshold = self.threshold
        if threshold is None:
            threshold = real(-torch.inf, self.sum_exp.device).expand_as(self.sum_exp)
        return torch.cat([self.finite_max, threshold, self.sum_exp], dim=1)


def row_stats(
    logits: Tensor,
    params: RowParams,
    exp_noise: Tensor | None = None,  # With it, each row gets a token. Without, only greedy ones.
    drafts: Tensor | None = None,  # [rows, 1]; the token is drawn from p without the draft.
) -> RowStats:
    (count, vocab), names = logits.shape, list[str]()

    def of_chunk(rows: slice) -> list[Tensor]:
        given = (part if part is None else part[rows] for part in (exp_noise, drafts))
        # On an NPU, each operator would make its own copy of strided logits.
        found = _stats_of(logits[rows].contiguous(), params[rows], *given)._asdict()
        names[:] = (name for name in found if found[name] is not None)
        return [found[name] for name in names]

    top_k = filters.small_top_k(params, vocab)
    columns = by_chunk(of_chunk, count, top_k * max(top_k, TILE) or vocab)
    return RowStats(**dict(zip(names, columns, strict=True)))


def draw(masses: Tensor, weights_in: WeightsIn, exp_noise: Tensor) -> Tensor:
    """Draws by Gumbel-max a tile by its mass, then a token in that tile. Returns [rows, 1]."""
    scores = masses if masses.shape[1] == 1 else masses / exp_noise[:, TILE:]
    tile = scores.argmax(1, keepdim=True)
    lane = weights_in(tile).div_(exp_noise[:, :TILE]).argmax(1, keepdim=True)
    return torch.add(lane, tile, alpha=TILE, out=torch.empty_like(lane, dtype=torch.int32))


def _stats_of(
    logits: Tensor, params: RowParams, exp_noise: Tensor | None, drafts: Tensor | None
) -> RowStats:
    if exp_noise is None and filters.sorts(params, logits.shape[1]):
        max_logit = logits.amax(1, keepdim=True)
        softmax = Softmax.of(max_logit, params.divisor)
        threshold, sum_exp = filters.by_sort(as_tiles(logits), softmax, params)
        stats = RowStats(max_logit, softmax.finite_max, sum_exp, threshold)
    else:
        max_logit, kept, masses, weights_in = _weigh(logits, params)
        stats = RowStats(max_logit, kept.finite_max, masses.sum(1, keepdim=True), kept.threshold)
        if drafts is not None:
            weight, weights_in = _leave_out(drafts, masses, weights_in)
            stats = stats._replace(p_of_draft=weight.div_(stats.sum_exp))
        if exp_noise is not None:
            stats = stats._replace(token=draw(masses, weights_in, exp_noise))
    if params.greedy is None:
        return stats
    best = logits.argmax(1, keepdim=True)
    token = best if stats.token is None else torch.where(params.greedy, best, stats.token)
    return stats._replace(token=token)


def _leave_out(drafts: Tensor, masses: Tensor, weights_in: WeightsIn) -> tuple[Tensor, WeightsIn]:
    """Takes the drafts out of `masses`, and returns their weights and the tiles without them."""

    def draft_in(tile: Tensor, weights: Tensor) -> Tensor:
        return indices(weights.shape[1], tile.device) == torch.sub(drafts, tile, alpha=TILE)

    def others_in(tile: Tensor) -> Tensor:
        weights = weights_in(tile)
        return weights.masked_fill_(draft_in(tile, weights), TRACE)

    tile = quotient(drafts, TILE, torch.int64).clamp_(0, masses.shape[1] - 1)
    weights = weights_in(tile)
    is_draft = draft_in(tile, weights)
    of_drafts = (weights * is_draft).sum(1, keepdim=True)
    others = weights.masked_fill_(is_draft, TRACE).sum(1, keepdim=True)
    store(masses.view(-1), flat_places(tile, masses.shape[1]), others)
    return of_drafts, others_in


def _weigh(logits: Tensor, params: RowParams) -> tuple[Tensor, Softmax, Tensor, WeightsIn]:
    """Returns each row's largest logit, its softmax, its tiles' masses, and their weights."""
    tiled = as_tiles(logits)
    if filters.small_top_k(params, logits.shape[1]):
        tile_maxima = tiled.amax(2)
        max_logit = tile_maxima.amax(1, keepdim=True)
        softmax = Softmax.of(max_logit, params.divisor)
        threshold, masses = filters.in_best_tiles(tiled, tile_maxima, softmax, params)
        kept = softmax.above(threshold)
        return max_logit, kept, masses, lambda tile: kept.weights(read_tiles(tiled, tile))
    max_logit = logits.amax(1, keepdim=True)
    softmax = Softmax.of(max_logit, params.divisor)
    if filters.sorts(params, logits.shape[1]):
        softmax = softmax.above(filters.by_sort(tiled, softmax, params)[0])
    else:
        softmax = softmax.above(filters.by_min_p(softmax, params))
    weights = softmax.weights(tiled.flatten(1)).view(tiled.shape)
    return max_logit, softmax, weights.sum(2), partial(read_tiles, weights)
