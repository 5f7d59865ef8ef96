"""Reduces each row of logits to its statistics, with the token that it would emit."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import filters
from ascend_spec.ops.torch_backend.forms import quotient
from ascend_spec.ops.torch_backend.rows import RowParams
from ascend_spec.ops.torch_backend.softmax import Softmax
from ascend_spec.ops.torch_backend.tiles import as_tiles, by_chunk, indices, read_tiles

# The weight left to a rejected draft. It is drawn only if rounding alone has rejected it.
_TRACE = 2.0**-100

WeightsIn = Callable[[Tensor], Tensor]  # From a tile of each row to its tokens' weights.


class RowStats(NamedTuple):
    """Holds [rows, 1] columns. One that was not asked for is None."""

    max_logit: Tensor  # NaN for a row that holds one.
    sum_exp: Tensor
    threshold: Tensor | None = None
    token: Tensor | None = None
    p_of_draft: Tensor | None = None

    def summaries(self) -> Tensor:
        """Returns [rows, 3], as in `DraftDistributions`."""
        threshold = self.threshold
        if threshold is None:
            threshold = torch.full_like(self.sum_exp, -torch.inf)
        return torch.cat([self.max_logit.float(), threshold.float(), self.sum_exp], dim=1)


def row_stats(
    logits: Tensor,
    params: RowParams,
    exp_noise: Tensor | None = None,  # With it, each row gets a token.
    drafts: Tensor | None = None,  # [rows, 1]; the token is drawn from p without the draft,
    keeps_draft: Tensor | None = None,  # but not in these rows.
) -> RowStats:
    (count, vocab), names = logits.shape, list[str]()

    def of_chunk(rows: slice) -> list[Tensor]:
        given = (part if part is None else part[rows] for part in (exp_noise, drafts, keeps_draft))
        # On an NPU, each operator would make its own copy of strided logits.
        found = _stats_of(logits[rows].contiguous(), params[rows], *given)._asdict()
        names[:] = (name for name in found if found[name] is not None)
        return [found[name] for name in names]

    top_k = filters.small_top_k(params, vocab)
    sorts = params.top_k is not None or params.top_p is not None
    columns = by_chunk(of_chunk, count, top_k * max(top_k, TILE) or vocab * (4 if sorts else 1))
    return RowStats(**dict(zip(names, columns, strict=True)))


def draw(masses: Tensor, weights_in: WeightsIn, exp_noise: Tensor) -> Tensor:
    """Draws by Gumbel-max a tile by its mass, then a token in that tile. Returns [rows, 1]."""
    scores = masses if masses.shape[1] == 1 else masses / exp_noise[:, TILE:]
    tile = scores.argmax(1, keepdim=True)
    lane = weights_in(tile).div_(exp_noise[:, :TILE]).argmax(1, keepdim=True)
    return torch.add(lane, tile, alpha=TILE, out=torch.empty_like(lane, dtype=torch.int32))


def _stats_of(
    logits: Tensor,
    params: RowParams,
    exp_noise: Tensor | None,
    drafts: Tensor | None,
    keeps_draft: Tensor | None,
) -> RowStats:
    max_logit, threshold, masses, weights_in = _weigh(logits, params)
    stats = RowStats(max_logit, masses.sum(1, keepdim=True), threshold)
    if exp_noise is None:
        return stats
    if drafts is not None:
        lanes, with_draft = indices(min(TILE, logits.shape[1]), logits.device), weights_in

        def without_draft(weights: Tensor, is_draft: Tensor) -> Tensor:
            left_out = is_draft if keeps_draft is None else is_draft > keeps_draft
            return weights.masked_fill_(left_out, _TRACE)

        def draft_in(tile: Tensor) -> Tensor:
            return lanes == torch.sub(drafts, tile, alpha=TILE)

        def weights_in(tile: Tensor) -> Tensor:
            return without_draft(with_draft(tile), draft_in(tile))

        tile = quotient(drafts, TILE, torch.int64).clamp_(0, masses.shape[1] - 1)
        weights, is_draft = with_draft(tile), draft_in(tile)
        stats = stats._replace(p_of_draft=(weights * is_draft).sum(1, True).div_(stats.sum_exp))
        masses.scatter_(1, tile, without_draft(weights, is_draft).sum(1, keepdim=True))
    token = draw(masses, weights_in, exp_noise)
    if params.greedy is not None:
        token = torch.where(params.greedy, logits.argmax(1, keepdim=True), token)
    return stats._replace(token=token)


def _weigh(logits: Tensor, params: RowParams) -> tuple[Tensor, Tensor | None, Tensor, WeightsIn]:
    """Returns each row's largest logit, its threshold, its tiles' masses, and their weights."""
    tiled = as_tiles(logits)
    if filters.small_top_k(params, logits.shape[1]):
        tile_maxima = tiled.amax(2)
        max_logit = tile_maxima.amax(1, keepdim=True)
        softmax = Softmax.of(max_logit, params.temperature)
        threshold, masses = filters.in_best_tiles(tiled, tile_maxima, softmax, params)
        kept = softmax.above(threshold)
        return max_logit, threshold, masses, lambda tile: kept.weights(read_tiles(tiled, tile))
    max_logit = logits.amax(1, keepdim=True)
    softmax = Softmax.of(max_logit, params.temperature)
    softmax = softmax.above(filters.by_sort(logits, softmax, params))
    weights = softmax.weights(tiled.flatten(1)).view(tiled.shape)
    return max_logit, softmax.threshold, weights.sum(2), partial(read_tiles, weights)
