"""Finds each row's cut, and replaces its tile masses by those that the cut keeps."""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    CUT,
    FLOAT32_MAX,
    GREEDY_BELOW,
    INF,
    RECORD,
    kernel,
    load_padded,
    row_at,
    row_peak,
    weights,
)
from ascend_spec.ops.triton_backend.cut import MAX_WALK, search, walk, weigh
from ascend_spec.ops.triton_backend.requests import filters_of, rows_of


@triton.jit
def _logit_of(weight: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.minimum(peak, FLOAT32_MAX) + temperature * tl.log(weight)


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
    tile_peaks: tl.tensor,
    tile_masses: tl.tensor,  # in; out, relative to the row's peak
    num_tiles: tl.tensor,
    records: tl.tensor,  # out: the cut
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
            source, row_masses = (
                row_at(logits, row, row_stride),
                row_at(tile_masses, row, num_tiles),
            )
            peaks = load_padded(row_at(tile_peaks, row, num_tiles), 0, num_tiles, -INF, TILES)
            peak = row_peak(peaks)
            masses = load_padded(row_masses, 0, num_tiles, 0.0, TILES)
            masses *= weights(peaks, peak, temperature)
            total = tl.sum(masses, 0)
            top_k, top_p, min_p = filters_of(request, top_ks, top_ps, min_ps, flags)
            cut = _logit_of(min_p, peak, temperature)

            # Stage 0 is min-p with top-k; stage 1 is top-p, on what that kept.
            count_goal = tl.where((top_k > 0) & (top_k < vocab), top_k.to(tl.float32), INF)
            first_stage = tl.where((count_goal < INF) | (min_p > 0), 0, 1)
            stages = tl.where(peak > -INF, tl.where(top_p < 1, 2, 1), 0)
            stored = 0
            for stage in range(first_stage, stages):
                by_mass = stage == 1
                goal = tl.where(by_mass, top_p * total, count_goal)
                # Even a whole vocabulary below this would weigh less than top-p drops.
                negligible = _logit_of((total - goal) / vocab, peak, temperature)
                least = tl.where(by_mass, tl.maximum(cut, negligible), cut)
                too_far = (stage == 0) & ((goal > MAX_WALK) & (goal < INF))
                steps = tl.where(too_far, 0, MAX_WALK)
                cut, masses, reached, left = walk(
                    source, peaks, peak, temperature, cut, goal, by_mass, steps, vocab, TILES
                )
                total = tl.sum(masses, 0)
                if (left >= cut) & (left > -INF):
                    if (not reached) & (goal < INF):
                        found = search(
                            source, peak, temperature, goal, by_mass, least, left, vocab, SPARE_BITS
                        )
                        cut = tl.maximum(cut, found)
                    last = stage == stages - 1
                    total = weigh(source, peak, temperature, cut, row_masses, last, vocab)
                    stored = last.to(tl.int32)
            if stored == 0:
                tiles = tl.arange(0, TILES)
                tl.store(row_masses + tiles, masses, mask=tiles < num_tiles)
            tl.store(row_at(records, row, RECORD) + CUT, cut)
