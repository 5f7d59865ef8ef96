"""Lays out `row_stats`, in which each kernel leaves a row's results for the next, in fp32.

A summary is as in `DraftDistributions`. The scan writes the spans' and the tiles' parts.
"""

import math

import triton
import triton.language as tl

from ascend_spec.ops.noise import MAX_VOCAB
from ascend_spec.ops.triton_backend.common import (
    INF,
    SCAN_WIDTH,
    SPAN,
    SPAN_TILES,
    TILE,
    first_equal,
    kept_weights,
    load_padded,
    max_or_nan,
    weights,
)

MAX_LOGIT, THRESHOLD, SUM_EXP = map(tl.constexpr, (0, 1, 2))  # The summary of p.
P_OF_DRAFT, Q_OF_DRAFT = map(tl.constexpr, (3, 4))
IS_SAMPLED = tl.constexpr(5)  # 1 if the row's draft has a q, and 0 if that is one-hot.
SCORES = tl.constexpr(8)  # Room for those fields, which `score_kernel` stores at once.
TOKEN = tl.constexpr(8)  # The row's own draw under `coupled`; -1 if it has none.
SEARCH = tl.constexpr(16)  # The state of the search for the threshold.

SPANS = tl.constexpr(MAX_VOCAB // SPAN.value)
SPAN_MAXIMA = tl.constexpr(32)  # NaN for a span that holds one.
SPAN_MASSES = tl.constexpr(SPAN_MAXIMA.value + SPANS.value)  # Relative to the span's maximum.
TILE_MAXIMA = tl.constexpr(SPAN_MASSES.value + SPANS.value)
_SCAN_TILES = tl.constexpr(SCAN_WIDTH.value // TILE.value)


def fixed_width(vocab: int) -> int:
    """Returns the offset of `partial_sums`, which only some calls need."""
    tiles = math.ceil(vocab / SCAN_WIDTH.value) * _SCAN_TILES.value
    return int(TILE_MAXIMA.value + TILE.value + 3 * tiles)


@triton.jit
def num_tiles(vocab: tl.tensor) -> tl.tensor:
    """Returns a row's number of tiles, with room for all that the scan writes."""
    return tl.cdiv(vocab, SCAN_WIDTH) * _SCAN_TILES


@triton.jit
def tile_masses(stats: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Returns where the tiles' masses are. Each is relative to the maximum of its span."""
    return stats + (num_tiles(vocab) + TILE_MAXIMA)


@triton.jit
def exp_noise(stats: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Returns where a draw's noise is: that of a tile's tokens, and then that of the tiles."""
    return stats + (2 * num_tiles(vocab) + TILE_MAXIMA)


@triton.jit
def partial_sums(stats: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Returns where the cores that share a row leave their sums: of a search, then of a surplus."""
    return stats + (3 * num_tiles(vocab) + (TILE_MAXIMA + TILE))


@triton.jit
def span_maxima(stats: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    return load_padded(stats + SPAN_MAXIMA, 0, tl.cdiv(vocab, SPAN), -INF, SPANS)


@triton.jit
def unfiltered(
    source: tl.tensor, stats: tl.tensor, vocab: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a sampled row's largest logit, or NaN if it holds one, and the sum of its weights."""
    maxima = span_maxima(stats, vocab)
    max_logit = max_or_nan(maxima, 0)
    masses = load_padded(stats + SPAN_MASSES, 0, tl.cdiv(vocab, SPAN), 0.0, SPANS)
    sum_exp = tl.sum(masses * weights(maxima, max_logit, temperature), 0)
    if sum_exp == INF:  # The scan has left it to us to count the logits that are +inf.
        sum_exp, first = 0.0, 0
        while first < vocab:
            x = load_padded(source, first, vocab, 0.0, SPANS)
            sum_exp, first = sum_exp + tl.sum(tl.where(x == INF, 1.0, 0.0), 0), first + SPANS
    return max_logit, sum_exp


@triton.jit
def best_tile(stats: tl.tensor, maxima: tl.tensor, max_logit: tl.tensor) -> tl.tensor:
    """Returns the first token of the first tile that holds `max_logit`, given the spans' maxima."""
    first = first_equal(maxima, max_logit, SPANS) * SPAN_TILES
    of_tiles = tl.load(stats + TILE_MAXIMA + first + tl.arange(0, SPAN_TILES))
    return (first + first_equal(of_tiles, max_logit, SPAN_TILES)) * TILE


@triton.jit
def probabilities(x: tl.tensor, summary: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Returns the probabilities of logits `x` under a stored summary."""
    max_logit, threshold = tl.load(summary + MAX_LOGIT), tl.load(summary + THRESHOLD)
    return kept_weights(x, max_logit, threshold, temperature) * (1 / tl.load(summary + SUM_EXP))
