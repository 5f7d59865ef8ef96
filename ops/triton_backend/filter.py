"""Min-p, top-k and top-p without a sort: finds each row's cut, or leaves it to the search.

A cut is the largest logit at which an amount, summed over the logits at or above it, reaches a
goal. The amount is a count for top-k and a mass for top-p. In most rows a short walk finds it,
which takes the largest value left and reads one tile a step.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    ALL_ROUGH,
    CUT,
    FLOAT32_MAX,
    GREEDY_BELOW,
    HAS_ROUGH,
    INF,
    PEAK,
    RECORD,
    TILE,
    TOTAL,
    first_equal,
    has,
    kernel,
    load_padded,
    row_at,
    row_peak,
    weights,
)
from ascend_spec.ops.triton_backend.edits import edit_of, places_of, read
from ascend_spec.ops.triton_backend.requests import filters_of, rows_of
from ascend_spec.ops.triton_backend.search import (
    BY_COUNT,
    BY_MASS,
    SETTLED,
    STAGE,
    begin_search,
    found_cut,
)

WALKED_TOP_K = tl.constexpr(128)  # A request with a top-k up to this needs no search.
_MAX_STEPS = tl.constexpr(64)


@triton.jit
def _logit_of(weight: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.minimum(peak, FLOAT32_MAX) + temperature * tl.log(weight)


@triton.jit
def _may_arrive(
    missing: tl.tensor, gain: tl.tensor, steps: tl.tensor, max_steps: tl.tensor
) -> tl.tensor:
    """Whether the steps left can supply what the goal lacks. Under min-p alone there is no goal."""
    in_reach = (missing == INF) | ((max_steps - steps) * gain >= missing)
    return (max_steps == INF) | ((steps < max_steps) & in_reach)


@kernel
def filter_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    rough: tl.tensor,
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    tile_peaks: tl.tensor,
    tile_masses: tl.tensor,
    num_tiles: tl.tensor,
    records: tl.tensor,  # out: the summary so far, and what to search for
    sums: tl.tensor,
    parts: tl.tensor,
    searches_done: tl.tensor,  # It runs again after a search, for a row with two to do.
    searches_left: tl.tensor,
    side: tl.tensor,  # The one that the search's first pass reads.
    flags: tl.tensor,
    TILES: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> None:
    for item in range(tl.program_id(0), size * width, tl.num_programs(0)):
        request, step = item // width, item % width
        start, count = rows_of(request, bounds, width, num_rows, flags)
        temperature = tl.load(temperatures + request)
        if (step < count) & (temperature >= GREEDY_BELOW):
            row = start + step
            source, record = row_at(logits, row, row_stride), row_at(records, row, RECORD)
            edit, before = edit_of(request, edits), drafts + request * (width - 1)
            peaks = load_padded(row_at(tile_peaks, row, num_tiles), 0, num_tiles, -INF, TILES)
            peak = row_peak(peaks)
            top_k, top_p, min_p = filters_of(request, top_ks, top_ps, min_ps, flags)
            count_goal = tl.where((top_k > 0) & (top_k < vocab), top_k.to(tl.float32), INF)
            is_rough = has(flags, HAS_ROUGH) & (tl.load(rough + request) != 0)
            is_rough = is_rough | has(flags, ALL_ROUGH)
            if searches_done == 0:
                masses = load_padded(row_at(tile_masses, row, num_tiles), 0, num_tiles, 0.0, TILES)
                cut, total = -INF, tl.sum(masses * weights(peaks, peak, temperature), 0)
                stage = tl.where((count_goal < INF) | (min_p > 0), BY_COUNT, BY_MASS)
            else:
                cut, total = found_cut(record, sums, parts, row)
                stage = tl.load(record + STAGE).to(tl.int32) + 1

            stages = tl.where(peak > -INF, tl.where(top_p < 1, 2, 1), 0)
            searched = SETTLED * 1
            while (stage < stages) & (searched == SETTLED):
                by_mass = stage == BY_MASS
                goal = tl.where(by_mass, top_p * total, count_goal)
                new_cut = tl.where(by_mass, cut, _logit_of(min_p, peak, temperature))
                # The walk alone is always right, however long it takes.
                may_stop = is_rough | (searches_left >= stages - stage)
                max_steps = tl.where(may_stop & (count_goal > WALKED_TOP_K), _MAX_STEPS, INF)
                left, level, amount, taken, steps = peaks, peak, 0.0, 0.0, 0.0
                going = _may_arrive(goal, 1.0, steps, max_steps)
                while going & ((level >= new_cut) & (level > -INF)):
                    tile = first_equal(left, level, TILES)
                    at = tile * TILE
                    x = read(
                        source, at, vocab, edit, copies, counts, prompts, before, step, flags, TILE
                    )
                    tied = tl.sum(tl.where(x == level, 1.0, 0.0), 0)
                    gain = weights(level, peak, temperature)
                    taken += tied * gain
                    amount = tl.where(by_mass, taken, amount + tied)
                    new_cut = tl.where(amount >= goal, level, new_cut)
                    below = tl.max(tl.where(x < level, x, -INF), 0)
                    left = tl.where(tl.arange(0, TILES) == tile, below, left)
                    level, steps = tl.max(left, 0), steps + 1
                    gain = tl.where(by_mass, gain, 1.0)
                    going = _may_arrive(goal - amount, gain, steps, max_steps)

                if (level < new_cut) | (level == -INF):
                    cut, total = new_cut, taken
                elif not is_rough:
                    # Even a whole vocabulary below this would weigh less than top-p drops.
                    negligible = _logit_of((total - goal) / vocab, peak, temperature)
                    least = tl.where(by_mass, tl.maximum(new_cut, negligible), new_cut)
                    most = tl.where(goal < INF, level, least)
                    copy, slot = places_of(edit, flags)
                    spare_bits = tl.where((copy < 0) & (slot < 0), SPARE_BITS, 0)
                    begin_search(record, goal, least, most, spare_bits, side)
                    cut, searched = new_cut, stage
                stage += 1
            tl.store(record + PEAK, peak)
            tl.store(record + CUT, cut)
            tl.store(record + TOTAL, total)
            tl.store(record + STAGE, searched.to(tl.float32))
