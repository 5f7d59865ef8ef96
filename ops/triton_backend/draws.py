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
def tile_bounds(
    stats: tl.tensor,
    noise: tl.tensor,
    vocab: tl.tensor,
    first: tl.tensor,
    max_logit: tl.tensor,
    threshold: tl.tensor,
    temperature: tl.tensor,
) -> tl.tensor:
    """Returns the bounds of the tiles from `first` on, with 0 for those that cannot be drawn."""
    masses_at, _, _ = offsets_of(vocab)
    count, maxima = tl.cdiv(vocab, TILE), span_maxima(stats, vocab, first // SPAN_TILES, _SPANS)
    masses = load_padded(stats + masses_at, first, count, 0.0, TILES)
    masses = tl.reshape(masses, (_SPANS, SPAN_TILES))
    masses = tl.reshape(masses * weights(maxima, max_logit, temperature)[:, None], (TILES,))
    if threshold > -INF:
        is_kept = load_padded(stats + TILE_MAXIMA, first, count, -INF, TILES) >= threshold
        masses = tl.where(is_kept, masses, 0.0)
    return masses / load_padded(noise + TILE, first, count, 1.0, TILES)


@triton.jit
def take_tile(left: tl.tensor, bound: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tile that has the largest `bound`, the bounds without it, and their largest."""
    tile = first_equal(left, bound, TILES)
    left = tl.where(is_lane(tile, TILES), 0.0, left)
    return tile, left, tl.max(left, 0)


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
