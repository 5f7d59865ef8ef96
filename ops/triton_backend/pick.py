"""Writes each row's record, with the token that the request would emit if it stopped there.

The scan's masses include what a cut drops, so they only bound each tile's score in the race. Tiles
are read in the order of those bounds, until no other can win: as a rule, after one or two.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    CUT,
    DRAFTING,
    FILTERED,
    GREEDY_BELOW,
    HAS_Q,
    INF,
    P_OF_DRAFT,
    PEAK,
    Q_OF_DRAFT,
    Q_SUMMARY,
    RECORD,
    SURPLUS,
    TILE,
    TOKEN,
    TOTAL,
    UNIFORM,
    first_equal,
    has,
    kept_weights,
    kernel,
    load_padded,
    row_at,
    row_peak,
    weights,
)
from ascend_spec.ops.triton_backend.draws import (
    ACCEPT_STREAM,
    COUPLED_STREAM,
    DRAFT_STREAM,
    PER_STEP,
    RECOVER_STREAM,
    make_key,
    race,
    race_clocks,
    race_scores,
    uniforms,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.requests import is_coupled, rows_of
from ascend_spec.ops.triton_backend.search import found_cut


@triton.jit
def _put(record: tl.tensor, field: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, RECORD) == field, value, record)


@triton.jit
def _q_of_draft(
    draft_logit: tl.tensor, summary: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The draft's probability under q, which is 1 if it was not sampled; then q's summary."""
    peak, cut, total = tl.load(summary + PEAK), tl.load(summary + CUT), tl.load(summary + TOTAL)
    q = kept_weights(tl.load(draft_logit).to(tl.float32), peak, cut, temperature) * (1 / total)
    return tl.where(total > 0, q, 1.0), peak, cut, total


@triton.jit
def _noise_of(
    seed: tl.tensor, position: tl.tensor, step: tl.tensor, couples: tl.tensor, flags: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The key of a row's draw, and its first counter."""
    key0, key1 = make_key(seed, position + tl.where(couples, step, 0))
    counter = DRAFT_STREAM + step.to(tl.int32) * PER_STEP
    counter = tl.where(has(flags, DRAFTING), counter, RECOVER_STREAM)
    return key0, key1, tl.where(couples, COUPLED_STREAM, counter)


@kernel
def pick_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    coupled: tl.tensor,
    steps: tl.tensor,  # The draft step of each request's first row,
    shared_step: tl.tensor,  # unless this is at least 0.
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    q_logits: tl.tensor,
    q_summaries: tl.tensor,
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    tile_peaks: tl.tensor,
    tile_masses: tl.tensor,
    num_tiles: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    records: tl.tensor,  # in, from the filter; out
    flags: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    for item in range(tl.program_id(0), size * width, tl.num_programs(0)):
        request, step = item // width, item % width
        start, count = rows_of(request, bounds, width, num_rows, flags)
        if step < count:
            row = start + step
            source, destination = row_at(logits, row, row_stride), row_at(records, row, RECORD)
            temperature = tl.load(temperatures + request)
            peaks = load_padded(row_at(tile_peaks, row, num_tiles), 0, num_tiles, -INF, TILES)
            masses = load_padded(row_at(tile_masses, row, num_tiles), 0, num_tiles, 0.0, TILES)
            peak = row_peak(peaks)
            masses *= weights(peaks, peak, temperature)
            sampled = (temperature >= GREEDY_BELOW) & (peak > -INF)
            cut, total = -INF, tl.where(sampled, tl.sum(masses, 0), 0.0)
            if has(flags, FILTERED) & sampled:
                cut, total = found_cut(destination, sums, parts, row)

            edit, before = edit_of(request, edits), drafts + request * (width - 1)
            draft = -1
            if step < count - 1:
                draft = tl.load(before + step)
            in_range = tl.minimum(tl.maximum(draft, 0), vocab - 1)
            record = _put(tl.zeros((RECORD,), tl.float32), Q_OF_DRAFT, 1.0)
            q_total, couples = 0.0, is_coupled(request, coupled, flags)
            if has(flags, HAS_Q) & (tl.where(couples, -1, draft) >= 0):
                q_row = tl.load(q_slots + request) * q_depth + step
                q, q_peak, q_cut, q_total = _q_of_draft(
                    row_at(q_logits, q_row, vocab) + in_range,
                    row_at(q_summaries, q_row, 3),
                    temperature,
                )
                record = _put(record, Q_OF_DRAFT, q)
                record = _put(_put(record, Q_SUMMARY + PEAK, q_peak), Q_SUMMARY + CUT, q_cut)

            # After a draft that was not sampled, the recovered token comes from p without it.
            keeps_draft = (couples | (q_total > 0)) | (draft != in_range)
            left_out = tl.where(keeps_draft, -1, draft)
            draft_step = step + tl.where(shared_step < 0, tl.load(steps + request), shared_step)
            seed, position = tl.load(seeds + request), tl.load(positions + request)
            key0, key1, counter = _noise_of(seed, position, draft_step, couples, flags)
            clocks, lane_clocks = race_clocks(key0, key1, counter, TILES)
            bounds_left = race_scores(tl.where(peaks >= cut, masses, 0.0), clocks)

            # If only the draft has mass, it is the token: rounding alone can have rejected it.
            token, best, at_draft = left_out, -1.0, 0.0
            tile = tl.where(sampled, in_range // TILE, -1)  # The draft's is needed in any case.
            while tile >= 0:
                first = tile * TILE
                x = read(
                    source, first, vocab, edit, copies, counts, prompts, before, step, flags, TILE
                )
                kept, ids = kept_weights(x, peak, cut, temperature), first + tl.arange(0, TILE)
                at_draft += tl.sum(tl.where(ids == draft, kept, 0.0), 0)
                kept = tl.where(ids == left_out, 0.0, kept)
                here = tl.arange(0, TILES) == tile
                score = race_scores(tl.sum(kept, 0), tl.sum(tl.where(here, clocks, 0.0), 0))
                token = tl.where(score > best, first + race(kept, lane_clocks, TILE), token)
                best = tl.maximum(best, score)
                bounds_left = tl.where(here, -1.0, bounds_left)
                bound = tl.max(bounds_left, 0)
                tile = tl.where(bound > best, first_equal(bounds_left, bound, TILES), -1)

            record = _put(_put(_put(record, PEAK, peak), CUT, cut), TOTAL, total)
            record = _put(record, Q_SUMMARY + TOTAL, tl.where(sampled, q_total, 0.0))
            record = _put(record, P_OF_DRAFT, tl.where(sampled, at_draft * (1 / total), 0.0))
            record = _put(record, UNIFORM, uniforms(key0, key1, step + ACCEPT_STREAM))
            record = _put(record, TOKEN, tl.where(sampled, token, -1).to(tl.float32))
            tl.store(destination + tl.arange(0, RECORD), _put(record, SURPLUS, -1.0))
