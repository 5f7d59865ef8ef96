"""Decides each request: how many drafts it keeps, the token after them, or its fault."""

import triton
import triton.language as tl

from ascend_spec.ops.interface import Fault
from ascend_spec.ops.triton_backend.common import (
    GREEDY_BELOW,
    HAS_ARGMAX,
    INF,
    MAX_LOGIT,
    STATS_PER_ROW,
    TILE,
    TILES,
    TOKEN,
    first_equal,
    has,
    is_nan,
    kernel,
    larger,
    load_padded,
    max_or_nan,
    row_at,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import (
    filters_of,
    is_coupled,
    parameters_valid,
    rows_of,
)
from ascend_spec.ops.triton_backend.rules import count_accepted

_ALL_MASKED = tl.constexpr(int(Fault.ALL_MASKED))
_NAN = tl.constexpr(int(Fault.NAN))
_BAD_PARAMETER = tl.constexpr(int(Fault.BAD_PARAMETER))


@triton.jit
def _best_tile(tile_maxima: tl.tensor, num_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row's largest logit, and the first token of the first tile that has it."""
    max_logit, tile = -INF, 0
    for first in range(0, num_tiles, TILES):
        maxima = load_padded(tile_maxima, first, num_tiles, -INF, TILES)
        largest = max_or_nan(maxima, 0)
        tile = tl.where(largest > max_logit, first + first_equal(maxima, largest, TILES), tile)
        max_logit = larger(max_logit, largest)
    return max_logit, tile * TILE


@kernel
def finish_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    num_reqs: tl.tensor,
    rows_per_req: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    positions: tl.tensor,
    coupled: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    max_top_k: tl.tensor,
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    tile_maxima: tl.tensor,
    num_tiles: tl.tensor,
    row_stats: tl.tensor,  # Not read for greedy requests, so a greedy batch skips `pick_kernel`.
    max_logits: tl.tensor,
    argmaxes: tl.tensor,
    filler: tl.tensor,
    token_ids: tl.tensor,  # out
    num_accepted: tl.tensor,  # out
    failed: tl.tensor,  # out
    faults: tl.tensor,  # out
    flags: tl.tensor,
) -> None:
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        temperature, position = tl.load(temperatures + request), tl.load(positions + request)
        top_k, top_p, min_p = filters_of(request, top_ks, top_ps, min_ps, flags)
        valid = parameters_valid(temperature, position, top_k, top_p, min_p, max_top_k, flags)
        fault = tl.where(valid & (count > 0), 0, _BAD_PARAMETER)
        its_drafts = drafts + request * (rows_per_req - 1)
        its_stats = row_at(row_stats, start, STATS_PER_ROW)
        num_drafts = 0
        for step in range(count - 1):
            num_drafts += ((num_drafts == step) & (tl.load(its_drafts + step) >= 0)).to(tl.int32)

        # Greedy and coupled requests keep drafts for as long as they equal the target's own pick.
        greedy = temperature < GREEDY_BELOW
        by_picks = greedy | is_coupled(request, coupled, flags)
        accepted = count_accepted(
            its_stats, tl.where(by_picks | (fault != 0), 0, num_drafts), flags
        )
        last = -1
        for step in range(tl.where(fault == 0, num_drafts + 1, 0)):
            row = start + step
            if has(flags, HAS_ARGMAX):
                max_logit = tl.load(max_logits + row).to(tl.float32)
                token = tl.where(max_logit > -INF, tl.load(argmaxes + row).to(tl.int32), -1)
            elif greedy:
                max_logit, at = _best_tile(row_at(tile_maxima, row, num_tiles), num_tiles)
                source, edit = row_at(logits, row, row_stride), edit_of(request, edits)
                values = read(
                    source, at, vocab, edit, copies, counts, prompts, its_drafts, step, flags, TILE
                )
                token = tl.where(max_logit > -INF, at + first_equal(values, max_logit, TILE), -1)
            else:
                max_logit = tl.load(its_stats + step * STATS_PER_ROW + MAX_LOGIT)
                token = tl.load(its_stats + step * STATS_PER_ROW + TOKEN).to(tl.int32)
            fault = tl.where(is_nan(max_logit), _NAN, fault)
            last = tl.where(step == accepted, token, last)
            if (by_picks & (step == accepted)) & (step < num_drafts):
                accepted += (token == tl.load(its_drafts + step)).to(tl.int32)

        fault = tl.where((fault == 0) & (last < 0), _ALL_MASKED, fault)
        accepted = tl.where(fault == 0, accepted, 0)
        last = tl.where(fault == 0, last, filler)
        for step in range(rows_per_req):
            emitted = tl.where(step == accepted, last, -1)
            if step < accepted:
                emitted = tl.load(its_drafts + step)
            destination = token_ids + request * rows_per_req + step
            tl.store(destination, emitted.to(token_ids.dtype.element_ty))
        tl.store(num_accepted + request, accepted.to(tl.int64))
        tl.store(failed + request, (fault != 0).to(tl.int8))
        tl.store(faults + request, fault)
