"""Decides each request: how many drafts it keeps, or its fault."""

import triton.language as tl

from ascend_spec.ops.interface import Fault
from ascend_spec.ops.triton_backend.common import (
    GREEDY_BELOW,
    HAS_ARGMAX,
    INF,
    TILE,
    UNDRAWN,
    first_equal,
    has,
    is_nan,
    kernel,
    max_or_nan,
    row_at,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import is_coupled, parameters_valid, rows_of
from ascend_spec.ops.triton_backend.row_stats import MAX_LOGIT, TOKEN, best_tile, span_maxima
from ascend_spec.ops.triton_backend.rules import count_accepted

_ALL_MASKED = tl.constexpr(int(Fault.ALL_MASKED))
_NAN = tl.constexpr(int(Fault.NAN))
_BAD_PARAMETER = tl.constexpr(int(Fault.BAD_PARAMETER))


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
    seeds: tl.tensor,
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
    row_stats: tl.tensor,  # A greedy request needs only the scan's part.
    stats_stride: tl.tensor,
    max_logits: tl.tensor,
    argmaxes: tl.tensor,
    filler: tl.tensor,
    token_ids: tl.tensor,  # out
    num_accepted: tl.tensor,  # out
    failed: tl.tensor,  # out
    faults: tl.tensor,  # out
    flags: tl.tensor,
) -> None:
    request = tl.program_id(0)
    while request < num_reqs:
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        temperature = tl.load(temperatures + request)
        valid = parameters_valid(
            request, temperature, positions, top_ks, top_ps, min_ps, max_top_k, flags
        )
        fault = tl.where(valid & (count > 0), 0, _BAD_PARAMETER)
        its_drafts = drafts + request * (rows_per_req - 1)
        first_stats = row_at(row_stats, start, stats_stride)
        num_drafts = 0
        for step in range(count - 1):
            num_drafts += ((num_drafts == step) & (tl.load(its_drafts + step) >= 0)).to(tl.int32)

        # Greedy and coupled requests keep drafts for as long as they equal the target's own pick.
        greedy = temperature < GREEDY_BELOW
        by_picks, accepted = greedy | is_coupled(request, coupled, flags), 0
        if tl.where(by_picks | (fault != 0), 0, num_drafts) > 0:
            seed, position = tl.load(seeds + request), tl.load(positions + request)
            accepted = count_accepted(
                first_stats, stats_stride, vocab, num_drafts, seed, position, flags
            )
        last = -1
        for step in range(tl.where(fault == 0, num_drafts + 1, 0)):
            row, stats, token = start + step, first_stats + step * stats_stride, UNDRAWN * 1
            if has(flags, HAS_ARGMAX):
                max_logit = tl.load(max_logits + row).to(tl.float32)
                token = tl.load(argmaxes + row).to(tl.int32)
            elif greedy:
                maxima = span_maxima(stats, vocab)
                max_logit = max_or_nan(maxima, 0)
                if (step == accepted) & (max_logit > -INF):
                    at = best_tile(stats, maxima, max_logit)
                    source, edit = row_at(logits, row, row_stride), edit_of(request, edits)
                    x = read(source, at, vocab, edit, copies, counts, prompts, its_drafts, step,
                             flags, TILE)  # fmt: skip
                    token = at + first_equal(x, max_logit, TILE)
            else:
                max_logit = tl.load(stats + MAX_LOGIT)
                if by_picks:
                    token = tl.load(stats + TOKEN).to(tl.int32)
            fault = tl.where(is_nan(max_logit), _NAN, fault)
            if step == accepted:
                last = tl.where(max_logit > -INF, token, -1)
                if by_picks & (step < num_drafts):
                    accepted += (last == tl.load(its_drafts + step)).to(tl.int32)

        fault = tl.where((fault == 0) & (last == -1), _ALL_MASKED, fault)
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
        request += tl.num_programs(0)
