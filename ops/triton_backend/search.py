"""Finds a threshold that lies too deep for the filter's walk, with several cores on each row.

Ranks number the floats of a row's precision in order, and a bracket is a range of ranks that holds
the threshold. In a pass, each part of the row sums its amounts at evenly spaced pivots. The next
kernel adds up the parts, and narrows the bracket to the range between two pivots. A row has the
same parts in any batch, and so the same sums.
"""

import math

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    GREEDY_BELOW,
    MAX_LOGIT,
    SEARCH,
    STATS_PER_ROW,
    SUM_EXP,
    THRESHOLD,
    is_lane,
    kernel,
    row_at,
    weights,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import rows_of

# What a row is searched for: min-p with top-k, then top-p on what those kept.
BY_COUNT, BY_MASS, SETTLED = map(tl.constexpr, (0, 1, 2))
STAGE = tl.constexpr(SEARCH.value)
_GOAL = tl.constexpr(SEARCH.value + 1)
_SPARE_BITS = tl.constexpr(SEARCH.value + 2)
_BRACKETS = tl.constexpr(SEARCH.value + 3)  # Two of (low, high, stride), as the bits of int32.

MOST_PIVOTS = 41  # The fewest with which bf16 takes three passes.
MOST_PARTS = tl.constexpr(16)
_USUAL_PIVOTS = tl.constexpr(16)
_PIVOTS = tl.constexpr(64)
# For each part, the amounts and then any masses. A pass reads one side and writes the other.
_SIDE = tl.constexpr(MOST_PARTS.value * 2 * _PIVOTS.value)
SUMS_PER_ROW = tl.constexpr(2 * _SIDE.value)
CHUNK = tl.constexpr(2048)
_INF_BITS = tl.constexpr(0x7F800000)


def passes(spare_bits: int) -> int:
    """Returns how many passes tell all ranks apart.

    Ranks count with fp32's exponent, so those of fp16 have 19 bits.
    """
    return math.ceil((32 - spare_bits) / math.log2(MOST_PIVOTS))


@triton.jit
def _value_of(rank: tl.tensor, spare_bits: tl.tensor) -> tl.tensor:
    magnitude = (tl.maximum(rank, 0 - rank).to(tl.int32) << spare_bits).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _rank_of(value: tl.tensor, spare_bits: tl.tensor) -> tl.tensor:
    """Returns the rank of `value` among the floats of its row's precision. Both zeros have 0."""
    magnitude = (value.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> spare_bits
    return tl.where(value < 0, 0 - magnitude, magnitude)


@triton.jit
def _store_int(at: tl.tensor, value: tl.tensor) -> None:
    tl.store(at, value.to(tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _load_int(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32, bitcast=True).to(tl.int64)


@triton.jit
def _store_bracket(
    stats: tl.tensor, side: tl.tensor, low: tl.tensor, high: tl.tensor, stride: tl.tensor
) -> None:
    """Stores a bracket on `side`, with the `stride` between the pivots that are summed there.

    The stride is 0 if no pivots were summed.
    """
    bracket = stats + _BRACKETS + 3 * side
    _store_int(bracket, low)
    _store_int(bracket + 1, high)
    _store_int(bracket + 2, stride)


@triton.jit
def begin_search(
    stats: tl.tensor,
    goal: tl.tensor,
    least: tl.tensor,  # A lower bound on the threshold.
    most: tl.tensor,  # An upper bound on it.
    spare_bits: tl.tensor,  # Low bits of an fp32 that the row's precision leaves at zero.
    side: tl.tensor,
) -> None:
    # `least` need not have the row's precision, so its rank may be rounded up.
    low = tl.maximum(_rank_of(least, spare_bits) - 1, 0 - (_INF_BITS >> spare_bits))
    _store_bracket(stats, side, low, tl.maximum(_rank_of(most, spare_bits), low), low * 0)
    tl.store(stats + _GOAL, goal)
    tl.store(stats + _SPARE_BITS, spare_bits.to(tl.float32))


@triton.jit
def _add_parts(sums: tl.tensor, parts: tl.tensor) -> tl.tensor:
    part = tl.arange(0, MOST_PARTS)[:, None]
    at = part * (2 * _PIVOTS) + tl.arange(0, _PIVOTS)[None, :]
    return tl.sum(tl.load(sums + at, mask=part < parts, other=0.0), 0)


@triton.jit
def _narrowed(
    stats: tl.tensor, sums: tl.tensor, parts: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the bracket after a pass, and the last pivot whose amount reached the goal."""
    bracket = stats + _BRACKETS + 3 * side
    low, high, stride = _load_int(bracket), _load_int(bracket + 1), _load_int(bracket + 2)
    pivot = 0
    if stride > 0:
        amounts = _add_parts(sums + side * _SIDE, parts)
        reached = tl.where(amounts >= tl.load(stats + _GOAL), 1.0, 0.0)
        pivot = tl.maximum(tl.sum(reached, 0).to(tl.int32) - 1, 0)
        low = tl.minimum(low + stride * pivot, high)
        high = tl.minimum(low + stride - 1, high)
    return low, high, pivot


@triton.jit
def found_threshold(
    stats: tl.tensor, sums: tl.tensor, parts: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a row's threshold and sum_exp, once the filter and any search have run."""
    threshold, sum_exp = tl.load(stats + THRESHOLD), tl.load(stats + SUM_EXP)
    stage = tl.load(stats + STAGE)
    if stage != SETTLED:
        its_sums = row_at(sums, row, SUMS_PER_ROW)
        rank, _, pivot = _narrowed(stats, its_sums, parts, 0)
        spare_bits = tl.load(stats + _SPARE_BITS).to(tl.int32)
        threshold = tl.maximum(threshold, _value_of(rank, spare_bits))
        masses = _add_parts(its_sums + tl.where(stage == BY_COUNT, _PIVOTS, 0), parts)
        sum_exp = tl.sum(tl.where(is_lane(pivot, _PIVOTS), masses, 0.0), 0)
    return threshold, sum_exp


@kernel
def search_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    num_reqs: tl.tensor,
    rows_per_req: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    row_stats: tl.tensor,  # in; out: the bracket
    sums: tl.tensor,  # in; out
    parts: tl.tensor,
    side: tl.tensor,  # The half of `sums` to write, which is 0 in the last pass.
    max_stride: tl.tensor,  # As many ranks as the later passes can tell apart; 1 in the last.
    flags: tl.tensor,
) -> None:
    for item in range(tl.program_id(0), num_reqs * rows_per_req * parts, tl.num_programs(0)):
        request = item // parts // rows_per_req
        step = item // parts % rows_per_req
        part = item % parts
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        row, temperature = start + step, tl.load(temperatures + request)
        stats, stage = row_at(row_stats, row, STATS_PER_ROW), SETTLED * 1.0
        if (step < count) & (temperature >= GREEDY_BELOW):
            stage = tl.load(stats + STAGE)
        if stage != SETTLED:
            its_sums = row_at(sums, row, SUMS_PER_ROW)
            low, high, _ = _narrowed(stats, its_sums, parts, 1 - side)
            stride = tl.minimum((high - low) // _USUAL_PIVOTS + 1, max_stride)
            num_pivots = ((high - low) // stride + 1).to(tl.int32)
            idle = (num_pivots == 1) & (max_stride > 1)
            if part == 0:
                _store_bracket(stats, side, low, high, tl.where(idle, 0, stride))

            source, edit = row_at(logits, row, row_stride), edit_of(request, edits)
            before = drafts + request * (rows_per_req - 1)
            max_logit, threshold = tl.load(stats + MAX_LOGIT), tl.load(stats + THRESHOLD)
            spare_bits = tl.load(stats + _SPARE_BITS).to(tl.int32)
            # Under top-k the last pass also sums the masses, which saves a pass for sum_exp.
            kinds = tl.where((stage == BY_COUNT) & (max_stride == 1), 2, 1)
            totals, columns = tl.zeros((2 * _PIVOTS,), tl.float32), tl.arange(0, 2 * _PIVOTS)
            for first in range(part * CHUNK, tl.where(idle, 0, vocab), parts * CHUNK):
                x = read(
                    source, first, vocab, edit, copies, counts, prompts, before, step, flags, CHUNK
                )
                mass = weights(x, max_logit, temperature)
                for kind in range(kinds):
                    by_mass = (stage == BY_MASS) | (kind == 1)
                    amounts = tl.where(x >= threshold, tl.where(by_mass, mass, 1.0), 0.0)
                    for pivot in range(num_pivots):
                        level = _value_of(low + stride * pivot, spare_bits)
                        above = tl.sum(tl.where(x >= level, amounts, 0.0), 0)
                        totals += tl.where(is_lane(kind * _PIVOTS + pivot, 2 * _PIVOTS), above, 0.0)
            tl.store(its_sums + side * _SIDE + part * 2 * _PIVOTS + columns, totals)
