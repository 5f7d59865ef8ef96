"""Lays out `row_stats`, in which each kernel leaves a row's results for the next, in fp32.

A summary is as in `DraftDistributions`. After the single fields come the tiles' maxima and masses,
the spans' maxima and masses, and a draw's noise, which the scan writes, and then the partial sums.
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
TILE_MAXIMA = tl.constexpr(32)  # The parts from here on are as long as the vocabulary needs.

SPANS = tl.constexpr(MAX_VOCAB // SPAN.value)
_SCAN_TILES = tl.constexpr(SCAN_WIDTH.value // TILE.value)


def stride_for(vocab: int, sums: int) -> int:
    """Returns a row's length, with room for so many `partial_sums`, or for one in each span."""
    tiles = math.ceil(vocab / SCAN_WIDTH.value) * _SCAN_TILES.value
    spans = tiles // SPAN_TILES.value
    return int(TILE_MAXIMA.value + 3 * tiles + TILE.value + 2 * spans + max(sums, spans))


@triton.jit
def num_tiles(vocab: tl.tensor) -> tl.tensor:
    """Returns a row's number of tiles, with room for all that the scan writes."""
    return tl.cdiv(vocab, SCAN_WIDTH) * _SCAN_TILES


@triton.jit
def offsets_of(vocab: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the offsets of the tiles' masses, the spans' maxima and the spans' masses.

    Masses are relative to their span's maximum, which is NaN if the span holds one.
    """
    tiles = num_tiles(vocab)
    of_spans = 2 * tiles + TILE_MAXIMA
    return tiles + TILE_MAXIMA, of_spans, of_spans + tiles // SPAN_TILES


@triton.jit
def exp_noise(stats: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Returns where a draw's noise is: that of a tile's tokens, and then that of the tiles."""
    _, _, span_masses_at = offsets_of(vocab)
    return stats + (span_masses_at + num_tiles(vocab) // SPAN_TILES)


@triton.jit
def partial_sums(stats: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Returns where the cores that share a row leave their sums: of a search, then of a surplus."""
    return exp_noise(stats, vocab) + (num_tiles(vocab) + TILE)


@triton.jit
def span_maxima(
    stats: tl.tensor, vocab: tl.tensor, first: tl.tensor = 0, WIDTH: tl.constexpr = SPANS
) -> tl.tensor:
    _, maxima_at, _ = offsets_of(vocab)
    return load_padded(stats + maxima_at, first, tl.cdiv(vocab, SPAN), -INF, WIDTH)


@triton.jit
def unfiltered(
    source: tl.tensor, stats: tl.tensor, vocab: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a sampled row's largest logit, or NaN if it holds one, and the sum of its weights."""
    maxima = span_maxima(stats, vocab)
    max_logit = max_or_nan(maxima, 0)
    _, _, masses_at = offsets_of(vocab)
    masses = load_padded(stats + masses_at, 0, tl.cdiv(vocab, SPAN), 0.0, SPANS)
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
