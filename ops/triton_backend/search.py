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
    FILTERED,
    GREEDY_BELOW,
    INF,
    SEARCHED,
    SPAN,
    has,
    is_lane,
    kernel,
    larger,
    row_at,
    weights,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import rows_of
from ascend_spec.ops.triton_backend.row_stats import (
    MAX_LOGIT,
    SEARCH,
    SUM_EXP,
    THRESHOLD,
    partial_sums,
    unfiltered,
)

# What a row is searched for: min-p with top-k, then top-p on what those kept.
BY_COUNT, BY_MASS, SETTLED = map(tl.constexpr, (0, 1, 2))
STAGE = tl.constexpr(SEARCH.value)
_GOAL = tl.constexpr(SEARCH.value + 1)
_SPARE_BITS = tl.constexpr(SEARCH.value + 2)
_BRACKETS = tl.constexpr(SEARCH.value + 3)  # Two of (low, high, stride), as the bits of int32.

MOST_PIVOTS = 41  # The fewest with which bf16 takes three passes.
_USUAL_PIVOTS = tl.constexpr(8)
_PIVOTS = tl.constexpr(64)
_MOST_PARTS = tl.constexpr(32)
# Each part has two sides, of amounts and then any masses. A pass reads one and writes the other.
_SIDE = tl.constexpr(2 * _PIVOTS.value)
SUMS_PER_PART = tl.constexpr(2 * _SIDE.value)
_INF_BITS = tl.constexpr(0x7F800000)


def passes(spare_bits: int) -> int:
    """Returns how many passes tell all ranks apart.

    Ranks count with fp32's exponent, so those of fp16 have 19 bits.
    """
    return math.ceil((32 - spare_bits) / math.log2(MOST_PIVOTS))


def parts_of(vocab: int) -> int:
    """Returns the fewest parts that keep a part as short as it can be."""
    spans = math.ceil(vocab / SPAN.value)
    return math.ceil(spans / math.ceil(spans / _MOST_PARTS.value))


@triton.jit
def _num_parts(vocab: tl.tensor) -> tl.tensor:
    spans = tl.cdiv(vocab, SPAN)
    return tl.cdiv(spans, tl.cdiv(spans, _MOST_PARTS))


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
def _add_parts(
    sums: tl.tensor, vocab: tl.tensor, num_pivots: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    totals, parts, pivot = tl.zeros((WIDTH,), tl.float32), _num_parts(vocab), tl.arange(0, WIDTH)
    for first in range(0, parts, 16):  # All at once would crowd the core's buffer.
        part = first + tl.arange(0, 16)[:, None]
        is_summed = (part < parts) & (pivot[None, :] < num_pivots)
        at = sums + part * SUMS_PER_PART + pivot[None, :]
        totals += tl.sum(tl.load(at, mask=is_summed, other=0.0), 0)
    return totals


@triton.jit
def _narrowed(
    stats: tl.tensor, vocab: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the bracket after a pass, and the last pivot whose amount reached the goal."""
    bracket = stats + _BRACKETS + 3 * side
    low, high, stride = _load_int(bracket), _load_int(bracket + 1), _load_int(bracket + 2)
    pivot = 0
    if stride > 0:
        num_pivots = ((high - low) // stride + 1).to(tl.int32)
        amounts = _add_parts(partial_sums(stats, vocab) + side * _SIDE, vocab, num_pivots, _PIVOTS)
        indices = tl.arange(0, _PIVOTS).to(tl.float32)
        pivot = tl.max(tl.where(amounts >= tl.load(stats + _GOAL), indices, 0.0), 0).to(tl.int32)
        low = tl.minimum(low + stride * pivot, high)
        high = tl.minimum(low + stride - 1, high)
    return low, high, pivot


@triton.jit
def summary_of(
    source: tl.tensor, stats: tl.tensor, vocab: tl.tensor, temperature: tl.tensor, flags: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a sampled row's summary, once the scan and any filter and search have run."""
    if has(flags, FILTERED):
        max_logit, threshold = tl.load(stats + MAX_LOGIT), tl.load(stats + THRESHOLD)
        sum_exp, stage = tl.load(stats + SUM_EXP), tl.load(stats + STAGE)
        if has(flags, SEARCHED) & (stage != SETTLED):
            rank, _, pivot = _narrowed(stats, vocab, 0)
            spare_bits = tl.load(stats + _SPARE_BITS).to(tl.int32)
            threshold = larger(threshold, _value_of(rank, spare_bits))
            masses = partial_sums(stats, vocab) + tl.where(stage == BY_COUNT, _PIVOTS, 0)
            sum_exp = tl.sum(_add_parts(masses + pivot, vocab, 1, 8), 0)
    else:
        max_logit, sum_exp = unfiltered(source, stats, vocab, temperature)
        threshold = -INF
    return max_logit, threshold, tl.where(max_logit > -INF, sum_exp, 0.0)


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
    row_stats: tl.tensor,  # in; out: the bracket and the parts' sums
    stats_stride: tl.tensor,
    side: tl.tensor,  # The half of the sums to write, which is 0 in the last pass.
    max_stride: tl.tensor,  # As many ranks as the later passes can tell apart; 1 in the last.
    flags: tl.tensor,
) -> None:
    parts = _num_parts(vocab)
    item = tl.program_id(0)
    while item < num_reqs * rows_per_req * parts:
        request, step = item // parts // rows_per_req, item // parts % rows_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        row, temperature = start + step, tl.load(temperatures + request)
        stats, stage = row_at(row_stats, row, stats_stride), SETTLED * 1.0
        if (step < count) & (temperature >= GREEDY_BELOW):
            stage = tl.load(stats + STAGE)
        if stage != SETTLED:
            low, high, _ = _narrowed(stats, vocab, 1 - side)
            stride = tl.minimum((high - low) // _USUAL_PIVOTS + 1, max_stride)
            num_pivots, part = ((high - low) // stride + 1).to(tl.int32), item % parts
            # The bracket's own start matters only in the last pass, for its mass.
            first_pivot = (max_stride > 1).to(tl.int32)
            idle = num_pivots == first_pivot
            if part == 0:
                _store_bracket(stats, side, low, high, tl.where(idle, 0, stride))

            source, edit = row_at(logits, row, row_stride), edit_of(request, edits)
            before = drafts + request * (rows_per_req - 1)
            max_logit, threshold = tl.load(stats + MAX_LOGIT), tl.load(stats + THRESHOLD)
            spare_bits = tl.load(stats + _SPARE_BITS).to(tl.int32)
            # Under top-k the last pass also sums the masses, which saves a pass for sum_exp.
            kinds = tl.where((stage == BY_COUNT) & (max_stride == 1), 2, 1)
            totals = tl.zeros((_SIDE,), tl.float32)
            for first in range(part * SPAN, tl.where(idle, 0, vocab), parts * SPAN):
                x = read(
                    source, first, vocab, edit, copies, counts, prompts, before, step, flags, SPAN
                )
                for kind in range(kinds):
                    least = tl.where((stage == BY_MASS) | (kind == 1), 0.0, 1.0)  # 1 counts them.
                    amounts = larger(weights(x, max_logit, temperature), least)
                    for pivot in range(first_pivot, num_pivots):
                        level = larger(_value_of(low + stride * pivot, spare_bits), threshold)
                        above = tl.sum(tl.where(x >= level, amounts, 0.0), 0)
                        totals += tl.where(is_lane(kind * _PIVOTS + pivot, _SIDE), above, 0.0)
            sums = partial_sums(stats, vocab) + part * SUMS_PER_PART + side * _SIDE
            tl.store(sums + tl.arange(0, _SIDE), totals)
        item += tl.num_programs(0)
