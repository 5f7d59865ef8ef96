"""Writes each row's record, with the token that the request would emit if it stopped there."""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    COUPLED,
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
    uniforms,
)
from ascend_spec.ops.triton_backend.requests import rows_of


@triton.jit
def _put(record: tl.tensor, field: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, RECORD) == field, value, record)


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
    steps: tl.tensor,  # The draft step of each request's first row,
    shared_step: tl.tensor,  # unless this is at least 0.
    drafts: tl.tensor,
    max_drafts: tl.tensor,
    q_logits: tl.tensor,
    q_summaries: tl.tensor,
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    tile_peaks: tl.tensor,
    tile_masses: tl.tensor,
    num_tiles: tl.tensor,
    records: tl.tensor,  # out
    flags: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, TILE)
    for item in range(tl.program_id(0), size * width, tl.num_programs(0)):
        request, step = item // width, item % width
        start, count = rows_of(request, bounds, width, num_rows, flags)
        if step < count:
            row = start + step
            source, own_record = row_at(logits, row, row_stride), row_at(records, row, RECORD)
            temperature = tl.load(temperatures + request)
            peaks = load_padded(row_at(tile_peaks, row, num_tiles), 0, num_tiles, -INF, TILES)
            masses = load_padded(row_at(tile_masses, row, num_tiles), 0, num_tiles, 0.0, TILES)
            peak = row_peak(peaks)
            masses *= tl.where(has(flags, FILTERED), 1.0, weights(peaks, peak, temperature))
            cut = tl.where(has(flags, FILTERED), tl.load(own_record + CUT), -INF)
            sampled = (temperature >= GREEDY_BELOW) & (peak > -INF)
            total = tl.where(sampled, tl.sum(masses, 0), 0.0)

            draft = -1
            if (step < max_drafts) & (step < count - 1):
                draft = tl.load(drafts + request * max_drafts + step)
            in_range = tl.minimum(tl.maximum(draft, 0), vocab - 1)
            record = _put(tl.zeros((RECORD,), tl.float32), Q_OF_DRAFT, 1.0)
            q_total = 0.0
            if has(flags, HAS_Q) & (draft >= 0):
                q_row = tl.load(q_slots + request) * q_depth + step
                summary = row_at(q_summaries, q_row, 3)
                q_peak, q_cut = tl.load(summary + PEAK), tl.load(summary + CUT)
                q_total = tl.load(summary + TOTAL)
                logit = tl.load(row_at(q_logits, q_row, vocab) + in_range).to(tl.float32)
                q = kept_weights(logit, q_peak, q_cut, temperature) * (1 / q_total)
                record = _put(record, Q_OF_DRAFT, tl.where(q_total > 0, q, 1.0))
                record = _put(_put(record, Q_SUMMARY + PEAK, q_peak), Q_SUMMARY + CUT, q_cut)

            # A draft that was not sampled leaves p without that token as the residual.
            coupled = has(flags, COUPLED)
            left_out = tl.where((coupled | (q_total > 0)) | (draft != in_range), -1, draft)
            first = in_range // TILE * TILE
            values = load_padded(source, first, vocab, -INF, TILE)
            near = kept_weights(values, peak, cut, temperature)
            p = tl.sum(tl.where(first + lanes == draft, near, 0.0), 0) * (1 / total)
            rest = tl.sum(tl.where(first + lanes == draft, 0.0, near), 0)
            masses = tl.where(tl.arange(0, TILES) == (left_out + TILE) // TILE - 1, rest, masses)

            ahead = step + tl.where(shared_step < 0, tl.load(steps + request), shared_step)
            position = tl.load(positions + request) + tl.where(coupled, ahead, 0)
            key0, key1 = make_key(tl.load(seeds + request), position)
            counter = DRAFT_STREAM + ahead.to(tl.int32) * PER_STEP
            counter = tl.where(has(flags, DRAFTING), counter, RECOVER_STREAM)
            counter = tl.where(coupled, COUPLED_STREAM, counter)
            first = race(masses, key0, key1, counter + TILE, TILES) * TILE
            values = load_padded(source, first, vocab, -INF, TILE)
            near = kept_weights(values, peak, cut, temperature)
            near = tl.where(first + lanes == left_out, 0.0, near)
            token = first + race(near, key0, key1, counter, TILE)
            # Only the draft had mass, and rounding alone can reject it.
            token = tl.where(tl.max(near, 0) > 0, token, left_out)

            record = _put(_put(_put(record, PEAK, peak), CUT, cut), TOTAL, total)
            record = _put(record, Q_SUMMARY + TOTAL, tl.where(sampled, q_total, 0.0))
            record = _put(record, P_OF_DRAFT, tl.where(sampled, p, 0.0))
            record = _put(record, UNIFORM, uniforms(key0, key1, step + ACCEPT_STREAM))
            record = _put(record, TOKEN, tl.where(sampled, token, -1).to(tl.float32))
            tl.store(own_record + tl.arange(0, RECORD), _put(record, SURPLUS, -1.0))
