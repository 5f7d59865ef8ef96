"""Decides each request: how many drafts it keeps, the token after them, or its fault."""

import triton
import triton.language as tl

from ascend_spec.ops.interface import Fault
from ascend_spec.ops.triton_backend.common import (
    COUPLED,
    GREEDY_BELOW,
    INF,
    PEAK,
    RECORD,
    TILE,
    TOKEN,
    first_equal,
    has,
    is_nan,
    kernel,
    load_padded,
    row_at,
    row_peak,
)
from ascend_spec.ops.triton_backend.requests import filters_of, parameters_valid, rows_of
from ascend_spec.ops.triton_backend.rules import count_accepted

_ALL_MASKED = tl.constexpr(int(Fault.ALL_MASKED))
_NAN = tl.constexpr(int(Fault.NAN))
_BAD_PARAMETER = tl.constexpr(int(Fault.BAD_PARAMETER))


@triton.jit
def _best_token(
    row: tl.tensor,
    tile_peaks: tl.tensor,
    vocab: tl.tensor,
    num_tiles: tl.tensor,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The peak, and the lowest id that has it; -1 if all are masked."""
    peaks = load_padded(tile_peaks, 0, num_tiles, -INF, TILES)
    peak = row_peak(peaks)
    first = first_equal(peaks, peak, TILES) * TILE
    lane = first_equal(load_padded(row, first, vocab, -INF, TILE), peak, TILE)
    return peak, tl.where(peak > -INF, first + lane, -1)


@kernel
def finish_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    positions: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    max_top_k: tl.tensor,
    drafts: tl.tensor,
    tile_peaks: tl.tensor,
    num_tiles: tl.tensor,
    records: tl.tensor,  # Not read for greedy requests, which then need no launch to write them.
    token_ids: tl.tensor,  # out
    num_accepted: tl.tensor,  # out
    failed: tl.tensor,  # out
    faults: tl.tensor,  # out
    flags: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    for request in range(tl.program_id(0), size, tl.num_programs(0)):
        start, count = rows_of(request, bounds, width, num_rows, flags)
        temperature, position = tl.load(temperatures + request), tl.load(positions + request)
        top_k, top_p, min_p = filters_of(request, top_ks, top_ps, min_ps, flags)
        valid = parameters_valid(temperature, position, top_k, top_p, min_p, max_top_k, flags)
        fault = tl.where(valid & (count > 0), 0, _BAD_PARAMETER)
        its_drafts, its_records = drafts + request * (width - 1), row_at(records, start, RECORD)
        num_drafts = 0
        for step in range(count - 1):
            num_drafts += ((num_drafts == step) & (tl.load(its_drafts + step) >= 0)).to(tl.int32)

        # Greedy and coupled requests keep drafts for as long as they equal the target's own pick.
        greedy = temperature < GREEDY_BELOW
        by_picks = greedy | has(flags, COUPLED)
        accepted = count_accepted(
            its_records, tl.where(by_picks | (fault != 0), 0, num_drafts), flags
        )
        last = -1
        for step in range(tl.where(fault == 0, num_drafts + 1, 0)):
            row = start + step
            if greedy:
                source, peaks = row_at(logits, row, row_stride), row_at(tile_peaks, row, num_tiles)
                peak, token = _best_token(source, peaks, vocab, num_tiles, TILES)
            else:
                peak = tl.load(its_records + step * RECORD + PEAK)
                token = tl.load(its_records + step * RECORD + TOKEN).to(tl.int32)
            fault = tl.where(is_nan(peak), _NAN, fault)
            last = tl.where(step == accepted, token, last)
            if (by_picks & (step == accepted)) & (step < num_drafts):
                accepted += (token == tl.load(its_drafts + step)).to(tl.int32)

        fault = tl.where((fault == 0) & (last < 0), _ALL_MASKED, fault)
        accepted = tl.where(fault == 0, accepted, 0)
        for step in range(width):
            emitted = tl.where((step == accepted) & (fault == 0), last, -1)
            if step < accepted:
                emitted = tl.load(its_drafts + step)
            tl.store(token_ids + request * width + step, emitted.to(tl.int64))
        tl.store(num_accepted + request, accepted.to(tl.int64))
        tl.store(failed + request, (fault != 0).to(tl.int8))
        tl.store(faults + request, fault)
