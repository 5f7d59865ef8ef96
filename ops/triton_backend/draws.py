"""Draws a token by Gumbel-max: first a tile, and then a token in it.

The scan's masses include what a threshold drops and what q takes away, so they are only upper
bounds on the tiles' scores. A draw reads tiles in the order of those bounds until no other can win.
That takes one or two as a rule. A small residual takes more, but the smaller, the rarer it is.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    INF,
    SPAN_TILES,
    TILE,
    first_equal,
    is_lane,
    load_padded,
    weights,
)
from ascend_spec.ops.triton_backend.row_stats import TILE_MAXIMA, offsets_of, span_maxima

TILES = tl.constexpr(2048)  # The tiles that a draw orders at once.
_SPANS = tl.constexpr(TILES.value // SPAN_TILES.value)


@triton.jit
def _tile_bounds(
    stats: tl.tensor,
    noise: tl.tensor,
    vocab: tl.tensor,
    first: tl.tensor,
    threshold: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns the bounds of the tiles from `first` on, relative to their spans' maxima."""
    masses_at, _, _ = offsets_of(vocab)
    count = tl.cdiv(vocab, TILE)
    masses = load_padded(stats + masses_at, first, count, 0.0, WIDTH)
    if threshold > -INF:
        is_kept = load_padded(stats + TILE_MAXIMA, first, count, -INF, WIDTH) >= threshold
        masses = tl.where(is_kept, masses, 0.0)
    return masses / load_padded(noise + TILE, first, count, 1.0, WIDTH)


@triton.jit
def begin_draw(
    stats: tl.tensor,
    noise: tl.tensor,
    vocab: tl.tensor,
    first: tl.tensor,
    max_logit: tl.tensor,
    threshold: tl.tensor,
    temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the largest bound from tile `first` on, and three vectors about those tiles' spans.

    They hold each span's weight, the largest bound that it has left, and its tiles taken so far.
    """
    scales = weights(span_maxima(stats, vocab, first // SPAN_TILES, _SPANS), max_logit, temperature)
    bounds = _tile_bounds(stats, noise, vocab, first, threshold, TILES)
    left = scales * tl.max(tl.reshape(bounds, (_SPANS, SPAN_TILES)), 1)
    return tl.max(left, 0), scales, left, tl.zeros((_SPANS,), tl.float32)


@triton.jit
def take_tile(
    bound: tl.tensor,
    scales: tl.tensor,
    left: tl.tensor,
    taken: tl.tensor,
    stats: tl.tensor,
    noise: tl.tensor,
    vocab: tl.tensor,
    first: tl.tensor,
    threshold: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tile that has the largest `bound`, and the next bound, `left` and `taken`."""
    span = first_equal(left, bound, _SPANS)
    here, start = is_lane(span, _SPANS), span * SPAN_TILES + first
    bounds, lane = _tile_bounds(stats, noise, vocab, start, threshold, SPAN_TILES), span * 0
    taken += tl.where(here, 1.0, 0.0)
    for _ in range(tl.max(tl.where(here, taken, 0.0), 0).to(tl.int32)):
        lane = first_equal(bounds, tl.max(bounds, 0), SPAN_TILES)
        bounds = tl.where(is_lane(lane, SPAN_TILES), 0.0, bounds)
    left = tl.where(here, scales * tl.max(bounds, 0), left)
    return start + lane, tl.max(left, 0), left, taken


@triton.jit
def challenge(
    token: tl.tensor, best: tl.tensor, masses: tl.tensor, tile: tl.tensor, noise: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the leading token and its tile's score, after a tile whose tokens have `masses`."""
    score = tl.sum(masses, 0) / tl.load(noise + TILE + tile)
    if score > best:
        scores = masses / tl.load(noise + tl.arange(0, TILE))
        token, best = tile * TILE + first_equal(scores, tl.max(scores, 0), TILE), score
    return token, best
