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


@triton.jit
def _summarise(
    tile_peaks: tl.tensor,
    tile_masses: tl.tensor,
    num_tiles: tl.tensor,
    record: tl.tensor,
    temperature: tl.tensor,
    flags: tl.tensor,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's peak, its cut, and each tile's kept mass relative to that peak."""
    peaks = load_padded(tile_peaks, 0, num_tiles, -INF, TILES)
    masses = load_padded(tile_masses, 0, num_tiles, 0.0, TILES)
    peak = row_peak(peaks)
    # The scan weighs a tile against its own peak. The filter has already rescaled its masses.
    masses *= tl.where(has(flags, FILTERED), 1.0, weights(peaks, peak, temperature))
    return peak, tl.where(has(flags, FILTERED), tl.load(record + CUT), -INF), masses


@triton.jit
def _q_of_draft(
    draft_logit: tl.tensor, summary: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The draft's probability under q, which is 1 if it was not sampled; then q's summary."""
    peak, cut, total = tl.load(summary + PEAK), tl.load(summary + CUT), tl.load(summary + TOTAL)
    q = kept_weights(tl.load(draft_logit).to(tl.float32), peak, cut, temperature) * (1 / total)
    return tl.where(total > 0, q, 1.0), peak, cut, total


@triton.jit
def _weigh_draft(
    row: tl.tensor,
    vocab: tl.tensor,
    draft: tl.tensor,
    peak: tl.tensor,
    cut: tl.tensor,
    temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The target's mass at the draft, and in the rest of the draft's tile."""
    first = tl.minimum(tl.maximum(draft, 0), vocab - 1) // TILE * TILE
    tile = kept_weights(load_padded(row, first, vocab, -INF, TILE), peak, cut, temperature)
    is_draft = first + tl.arange(0, TILE) == draft
    return tl.sum(tl.where(is_draft, tile, 0.0), 0), tl.sum(tl.where(is_draft, 0.0, tile), 0)


@triton.jit
def _noise_of(
    seed: tl.tensor, position: tl.tensor, step: tl.tensor, flags: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The key of a row's draw, and its first counter."""
    key0, key1 = make_key(seed, position + tl.where(has(flags, COUPLED), step, 0))
    counter = DRAFT_STREAM + step.to(tl.int32) * PER_STEP
    counter = tl.where(has(flags, DRAFTING), counter, RECOVER_STREAM)
    return key0, key1, tl.where(has(flags, COUPLED), COUPLED_STREAM, counter)


@triton.jit
def _draw_in_tile(
    row: tl.tensor,
    vocab: tl.tensor,
    first: tl.tensor,
    left_out: tl.tensor,
    peak: tl.tensor,
    cut: tl.tensor,
    temperature: tl.tensor,
    key0: tl.tensor,
    key1: tl.tensor,
    counter: tl.tensor,
) -> tl.tensor:
    tile = kept_weights(load_padded(row, first, vocab, -INF, TILE), peak, cut, temperature)
    tile = tl.where(first + tl.arange(0, TILE) == left_out, 0.0, tile)
    token = first + race(tile, key0, key1, counter, TILE)
    # If only the draft had mass, it is the token: rounding alone can have rejected it.
    return tl.where(tl.max(tile, 0) > 0, token, left_out)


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
    for item in range(tl.program_id(0), size * width, tl.num_programs(0)):
        request, step = item // width, item % width
        start, count = rows_of(request, bounds, width, num_rows, flags)
        if step < count:
            row = start + step
            source, destination = row_at(logits, row, row_stride), row_at(records, row, RECORD)
            temperature = tl.load(temperatures + request)
            peak, cut, masses = _summarise(
                row_at(tile_peaks, row, num_tiles),
                row_at(tile_masses, row, num_tiles),
                num_tiles,
                destination,
                temperature,
                flags,
                TILES,
            )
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
                q, q_peak, q_cut, q_total = _q_of_draft(
                    row_at(q_logits, q_row, vocab) + in_range,
                    row_at(q_summaries, q_row, 3),
                    temperature,
                )
                record = _put(record, Q_OF_DRAFT, q)
                record = _put(_put(record, Q_SUMMARY + PEAK, q_peak), Q_SUMMARY + CUT, q_cut)

            # After a draft that was not sampled, the recovered token comes from p without it.
            keeps_draft = (has(flags, COUPLED) | (q_total > 0)) | (draft != in_range)
            left_out = tl.where(keeps_draft, -1, draft)
            at_draft, rest = _weigh_draft(source, vocab, draft, peak, cut, temperature)
            masses = tl.where(tl.arange(0, TILES) == (left_out + TILE) // TILE - 1, rest, masses)

            draft_step = step + tl.where(shared_step < 0, tl.load(steps + request), shared_step)
            seed, position = tl.load(seeds + request), tl.load(positions + request)
            key0, key1, counter = _noise_of(seed, position, draft_step, flags)
            first = race(masses, key0, key1, counter + TILE, TILES) * TILE
            token = _draw_in_tile(
                source, vocab, first, left_out, peak, cut, temperature, key0, key1, counter
            )

            record = _put(_put(_put(record, PEAK, peak), CUT, cut), TOTAL, total)
            record = _put(record, Q_SUMMARY + TOTAL, tl.where(sampled, q_total, 0.0))
            record = _put(record, P_OF_DRAFT, tl.where(sampled, at_draft * (1 / total), 0.0))
            record = _put(record, UNIFORM, uniforms(key0, key1, step + ACCEPT_STREAM))
            record = _put(record, TOKEN, tl.where(sampled, token, -1).to(tl.float32))
            tl.store(destination + tl.arange(0, RECORD), _put(record, SURPLUS, -1.0))
