"""Top-k and top-p without a sort.

Each is the largest logit value at which an amount, summed over the logits at or above it, reaches
a goal. The amount is a count for top-k and a mass for top-p. A short walk down from the peak finds
it in most rows, reading a tile a step. Other rows get a search, which reads the row a few times.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    INF,
    SPAN,
    SPAN_TILES,
    TILE,
    first_equal,
    kept_weights,
    load_padded,
    sum_tiles,
    weights,
)

MAX_WALK = tl.constexpr(128)
_PIVOTS = tl.constexpr(8)
_SEARCH_WIDTH = tl.constexpr(512)
_INF_BITS = tl.constexpr(0x7F800000)


@triton.jit
def walk(
    row: tl.tensor,
    tile_peaks: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    goal: tl.tensor,
    by_mass: tl.tensor,
    max_steps: tl.tensor,
    vocab: tl.tensor,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take the largest value left, until the cut is passed.

    Returns the cut, the mass taken from each tile, whether the goal was reached, and the largest
    value left.
    """
    taken = tl.zeros((TILES,), tl.float32)
    level = peak
    amount = 0.0
    steps = 0
    while ((level >= cut) & (level > -INF)) & (steps < max_steps):
        tile = first_equal(tile_peaks, level, TILES)
        values = load_padded(row, tile * TILE, vocab, -INF, TILE)
        tied = values == level
        mass = tl.sum(tl.where(tied, weights(values, peak, temperature), 0.0), 0)
        amount += tl.where(by_mass, mass, tl.sum(tl.where(tied, 1.0, 0.0), 0))
        cut = tl.where(amount >= goal, level, cut)
        here = tl.arange(0, TILES) == tile
        taken = tl.where(here, taken + mass, taken)
        tile_peaks = tl.where(here, tl.max(tl.where(values < level, values, -INF), 0), tile_peaks)
        level = tl.max(tile_peaks, 0)
        steps += 1
    return cut, taken, amount >= goal, level


@triton.jit
def _value_of(rank: tl.tensor, SPARE_BITS: tl.constexpr) -> tl.tensor:
    """Ranks number the floats of the logits' precision in order, from 0 for both zeros."""
    magnitude = (tl.maximum(rank, 0 - rank) << SPARE_BITS).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _rank_of(value: tl.tensor, SPARE_BITS: tl.constexpr) -> tl.tensor:
    magnitude = (value.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> SPARE_BITS
    return tl.where(value < 0, 0 - magnitude, magnitude)


@triton.jit
def search(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    goal: tl.tensor,
    by_mass: tl.tensor,
    least: tl.tensor,  # The cut is known to lie between this
    most: tl.tensor,  # and this.
    vocab: tl.tensor,
    SPARE_BITS: tl.constexpr,  # Low bits of an fp32 that the logits' dtype leaves at zero.
) -> tl.tensor:
    """The cut's rank stays between `low` and `high`; each pass leaves a ninth of that range."""
    # `least` need not have the logits' precision, so its rank may be rounded up.
    low = tl.maximum(_rank_of(least, SPARE_BITS) - 1, -(_INF_BITS >> SPARE_BITS)).to(tl.int64)
    high = _rank_of(most, SPARE_BITS).to(tl.int64)
    while low < high:
        stride = (high - low + _PIVOTS) // (_PIVOTS + 1)
        ranks = low.to(tl.int32) + stride.to(tl.int32) * (tl.arange(0, _PIVOTS) + 1)
        pivots = _value_of(tl.minimum(ranks, high.to(tl.int32)), SPARE_BITS)
        sums = tl.zeros((_PIVOTS, _SEARCH_WIDTH), tl.float32)
        for first in range(0, vocab, _SEARCH_WIDTH):
            values = load_padded(row, first, vocab, -INF, _SEARCH_WIDTH)
            amounts = tl.where(by_mass, weights(values, peak, temperature), 1.0)
            sums += tl.where(values[None, :] >= pivots[:, None], amounts[None, :], 0.0)
        reached = tl.sum(tl.where(tl.sum(sums, 1) >= goal, 1.0, 0.0), 0).to(tl.int32)
        low = tl.minimum(low + stride * reached, high)
        high = tl.where(reached < _PIVOTS, tl.minimum(high, low + stride - 1), high)
    return _value_of(low.to(tl.int32), SPARE_BITS)


@triton.jit
def weigh(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    tile_masses: tl.tensor,
    store: tl.tensor,
    vocab: tl.tensor,
) -> tl.tensor:
    """The mass at or above the cut, by reading the whole row."""
    sums = tl.zeros((SPAN_TILES,), tl.float32)
    for first in range(0, vocab, SPAN):
        values = load_padded(row, first, vocab, -INF, SPAN)
        masses = sum_tiles(kept_weights(values, peak, cut, temperature))
        sums += masses
        if store:
            tl.store(tile_masses + first // TILE + tl.arange(0, SPAN_TILES), masses)
    return tl.sum(sums, 0)
