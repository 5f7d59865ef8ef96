"""Finds each row's threshold for min-p, top-k and top-p without a sort, or starts a search.

A threshold is the largest logit at which an amount, summed over the logits at or above it, reaches
a goal. The amount is a count for top-k and a mass for top-p. In most rows a short walk finds it:
each step takes the largest value left and reads one tile. `search.py` finds the rest.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    ALL_MAY_SKIP,
    FLOAT32_MAX,
    GREEDY_BELOW,
    INF,
    SOME_MAY_SKIP,
    TILE,
    first_equal,
    has,
    is_lane,
    kernel,
    larger,
    load_padded,
    row_at,
    weights,
)
from ascend_spec.ops.triton_backend.edits import edit_of, is_edited, read
from ascend_spec.ops.triton_backend.request_params import filters_of, rows_of
from ascend_spec.ops.triton_backend.row_stats import (
    MAX_LOGIT,
    SUM_EXP,
    THRESHOLD,
    TILE_MAXIMA,
    unfiltered,
)
from ascend_spec.ops.triton_backend.search import (
    BY_COUNT,
    BY_MASS,
    SETTLED,
    STAGE,
    begin_search,
    summary_of,
)

WALKED_TOP_K = tl.constexpr(128)  # A request with a top-k up to this needs no search.
_MAX_STEPS = tl.constexpr(64)
_KEPT_STEPS = WALKED_TOP_K
_LANES = tl.constexpr(512)  # With more, a step has more vector work; with fewer, more scalar work.


@triton.jit
def _logit_of(weight: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.minimum(max_logit, FLOAT32_MAX) + temperature * tl.log(weight)


@triton.jit
def _folded_maxima(stats: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Returns a row's tile maxima in one vector. Tiles that lie `_LANES` apart share a lane."""
    folded, count = tl.full((_LANES,), -INF, tl.float32), tl.cdiv(vocab, TILE)
    for first in range(0, count, _LANES):
        folded = larger(folded, load_padded(stats + TILE_MAXIMA, first, count, -INF, _LANES))
    return folded


@triton.jit
def _may_arrive(
    missing: tl.tensor, gain: tl.tensor, steps: tl.tensor, max_steps: tl.tensor
) -> tl.tensor:
    """Returns whether the walk's remaining steps can supply what is `missing` from the goal.

    Under min-p alone there is no goal, and `missing` is infinite.
    """
    in_reach = (missing == INF) | ((max_steps - steps) * gain >= missing)
    return (max_steps == INF) | ((steps < max_steps) & in_reach)


@kernel
def filter_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    num_reqs: tl.tensor,
    rows_per_req: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    may_skip_filter: tl.tensor,
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    row_stats: tl.tensor,  # in; out: the summary so far, and what to search for
    stats_stride: tl.tensor,
    searches_done: tl.tensor,  # The kernel runs again after a search, as a row may need two.
    searches_left: tl.tensor,
    side: tl.tensor,  # The half of the sums that the search's first pass reads.
    flags: tl.tensor,
    SPARE_BITS: tl.constexpr,
) -> None:
    item = tl.program_id(0)
    while item < num_reqs * rows_per_req:
        request, step = item // rows_per_req, item % rows_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        temperature = tl.load(temperatures + request)
        if (step < count) & (temperature >= GREEDY_BELOW):
            row = start + step
            source, stats = row_at(logits, row, row_stride), row_at(row_stats, row, stats_stride)
            edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
            maxima = _folded_maxima(stats, vocab)
            top_k, top_p, min_p = filters_of(request, top_ks, top_ps, min_ps, flags)
            count_goal = tl.where((top_k > 0) & (top_k < vocab), top_k.to(tl.float32), INF)
            may_skip = has(flags, SOME_MAY_SKIP) & (tl.load(may_skip_filter + request) != 0)
            may_skip = may_skip | has(flags, ALL_MAY_SKIP)
            if searches_done == 0:
                max_logit, sum_exp = unfiltered(source, stats, vocab, temperature)
                threshold = -INF
                stage = tl.where((count_goal < INF) | (min_p > 0), BY_COUNT, BY_MASS)
            else:
                max_logit, threshold, sum_exp = summary_of(source, stats, vocab, temperature, flags)
                stage = tl.load(stats + STAGE).to(tl.int32) + 1

            stages = tl.where(max_logit > -INF, tl.where(top_p < 1, 2, 1), 0)
            searched = SETTLED * 1
            while (stage < stages) & (searched == SETTLED):
                by_mass = stage == BY_MASS
                goal = tl.where(by_mass, top_p * sum_exp, count_goal)
                min_p_threshold = _logit_of(min_p, max_logit, temperature)
                new_threshold = tl.where(by_mass, threshold, min_p_threshold)
                # Without a search to hand over to, the walk goes on: slow, but still right.
                may_stop = may_skip | (searches_left >= stages - stage)
                max_steps = tl.where(may_stop & (count_goal > WALKED_TOP_K), _MAX_STEPS, INF)
                left, level, amount, taken, steps = maxima, max_logit, 0.0, 0.0, 0.0
                # Each step's level and the mass so far, from which top-p can follow a top-k.
                levels = tl.full((_KEPT_STEPS,), -INF, tl.float32)
                masses = tl.zeros((_KEPT_STEPS,), tl.float32)
                going = _may_arrive(goal, 1.0, steps, max_steps)
                while going & ((level >= new_threshold) & (level > -INF)):
                    lane, tied, below = first_equal(left, level, _LANES), 0.0, -INF
                    for tile in range(lane, tl.cdiv(vocab, TILE), _LANES):
                        following = tl.load(stats + TILE_MAXIMA + tile)
                        if following >= level:
                            x = read(source, tile * TILE, vocab, edit, copies, counts, prompts,
                                     before, step, flags, TILE)  # fmt: skip
                            tied += tl.sum(tl.where(x == level, 1.0, 0.0), 0)
                            following = tl.max(tl.where(x < level, x, -INF), 0)
                        below = larger(below, following)
                    gain = weights(level, max_logit, temperature)
                    taken += tied * gain
                    amount = tl.where(by_mass, taken, amount + tied)
                    new_threshold = tl.where(amount >= goal, level, new_threshold)
                    levels = tl.where(is_lane(steps, _KEPT_STEPS), level, levels)
                    is_later = tl.arange(0, _KEPT_STEPS).to(tl.float32) >= steps
                    masses += tl.where(is_later, tied * gain, 0.0)
                    left = tl.where(is_lane(lane, _LANES), below, left)
                    level, steps = tl.max(left, 0), steps + 1
                    gain = tl.where(by_mass, gain, 1.0)
                    going = _may_arrive(goal - amount, gain, steps, max_steps)

                if (level < new_threshold) | (level == -INF):
                    threshold, sum_exp = new_threshold, taken
                    if (stage + 1 < stages) & (steps <= _KEPT_STEPS):
                        reached, stage = masses >= top_p * taken, stage + 1
                        threshold = tl.max(tl.where(reached, levels, -INF), 0)
                        sum_exp = tl.max(tl.where(levels >= threshold, masses, 0.0), 0)
                elif not may_skip:
                    # Even a whole vocabulary below this would weigh less than top-p drops.
                    negligible = _logit_of((sum_exp - goal) / vocab, max_logit, temperature)
                    least = tl.where(by_mass, tl.maximum(new_threshold, negligible), new_threshold)
                    most = tl.where(goal < INF, level, least)
                    spare_bits = tl.where(is_edited(request, edits, flags), 0, SPARE_BITS)
                    begin_search(stats, goal, least, most, spare_bits, side)
                    threshold, searched = new_threshold, stage
                stage += 1
            tl.store(stats + MAX_LOGIT, max_logit)
            tl.store(stats + THRESHOLD, threshold)
            tl.store(stats + SUM_EXP, sum_exp)
            tl.store(stats + STAGE, searched.to(tl.float32))
        item += tl.num_programs(0)
