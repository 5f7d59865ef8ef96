"""Draws a request's last token from the residual max(w p - q, 0), and sums that for `block`."""

import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    BLOCK,
    INF,
    SPAN,
    TILE,
    UNDRAWN,
    has,
    is_lane,
    kept_weights,
    kernel,
    larger,
    load_padded,
    row_at,
)
from ascend_spec.ops.triton_backend.draws import TILES, begin_draw, challenge, take_tile
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import is_coupled, rows_of
from ascend_spec.ops.triton_backend.row_stats import (
    IS_SAMPLED,
    MAX_LOGIT,
    SUM_EXP,
    THRESHOLD,
    exp_noise,
    partial_sums,
    probabilities,
)
from ascend_spec.ops.triton_backend.rules import block_survival


@kernel
def surplus_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    num_reqs: tl.tensor,
    rows_per_req: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    coupled: tl.tensor,
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    q_logits: tl.tensor,
    q_summaries: tl.tensor,
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    row_stats: tl.tensor,  # in; out: each span's sum
    stats_stride: tl.tensor,
    flags: tl.tensor,
) -> None:
    """Sums the residuals that the block rule tests: those of each sampled draft but the first."""
    spans, steps = tl.cdiv(vocab, SPAN), rows_per_req - 2
    item = tl.program_id(0)
    while item < num_reqs * steps * spans:
        request, step = item // spans // steps, item // spans % steps + 1
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        if step < tl.where(is_coupled(request, coupled, flags), 0, count - 1):
            row, span = start + step, item % spans
            source, stats = row_at(logits, row, row_stride), row_at(row_stats, row, stats_stride)
            weight = block_survival(row_at(row_stats, start, stats_stride), stats_stride, step)
            surplus, first = 0.0, span * SPAN
            if (weight > 0) & (tl.load(stats + IS_SAMPLED) > 0):
                edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
                x = read(
                    source, first, vocab, edit, copies, counts, prompts, before, step, flags, SPAN
                )
                q_row = tl.load(q_slots + request) * q_depth + step
                q_x = load_padded(row_at(q_logits, q_row, vocab), first, vocab, -INF, SPAN)
                temperature = tl.load(temperatures + request)
                q = probabilities(q_x, row_at(q_summaries, q_row, 3), temperature)
                surplus = tl.sum(larger(probabilities(x, stats, temperature) * weight - q, 0.0), 0)
            tl.store(partial_sums(stats, vocab) + span, surplus)
        item += tl.num_programs(0)


@kernel
def recover_kernel(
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
    q_logits: tl.tensor,
    q_summaries: tl.tensor,
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    row_stats: tl.tensor,
    stats_stride: tl.tensor,
    num_accepted: tl.tensor,
    token_ids: tl.tensor,  # in; out: the tokens that are `UNDRAWN`
    flags: tl.tensor,
) -> None:
    """Draws the recovered or bonus token, from the one row at which a request has stopped."""
    request = tl.program_id(0)
    while request < num_reqs:
        step = tl.load(num_accepted + request).to(tl.int32)
        destination = token_ids + request * rows_per_req + step
        if tl.load(destination) == UNDRAWN:
            start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
            first_stats = row_at(row_stats, start, stats_stride)
            source = row_at(logits, start + step, row_stride)
            stats, noise = first_stats + step * stats_stride, exp_noise(first_stats, vocab)
            edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
            temperature = tl.load(temperatures + request)
            is_sampled = tl.load(stats + IS_SAMPLED) > 0
            max_logit, threshold = tl.load(stats + MAX_LOGIT), tl.load(stats + THRESHOLD)
            draft, weight = -1, 1.0
            if step < count - 1:
                draft = tl.load(before + step)
            if has(flags, BLOCK) & is_sampled:
                weight = block_survival(first_stats, stats_stride, step)
            # The residual in units of the scan's weights is p - q * q_scale.
            q_scale = tl.load(stats + SUM_EXP) / weight

            # If rounding has left the residual empty, a second turn draws from p itself.
            token, best, first, tiles = -1, 0.0, 0, tl.cdiv(vocab, TILE)
            while first < tiles:
                bound, scales, left, taken = begin_draw(
                    stats, noise, vocab, first, max_logit, threshold, temperature
                )
                while bound > best:
                    tile, bound, left, taken = take_tile(
                        bound, scales, left, taken, stats, noise, vocab, first, threshold
                    )
                    at = tile * TILE
                    x = read(
                        source, at, vocab, edit, copies, counts, prompts, before, step, flags, TILE
                    )
                    kept = kept_weights(x, max_logit, threshold, temperature)
                    if is_sampled & (draft >= 0):
                        q_row = tl.load(q_slots + request) * q_depth + step
                        q_x = load_padded(row_at(q_logits, q_row, vocab), at, vocab, -INF, TILE)
                        q = probabilities(q_x, row_at(q_summaries, q_row, 3), temperature)
                        kept = larger(kept - q * q_scale, 0.0)
                    else:
                        kept = tl.where(is_lane(draft - at, TILE), 0.0, kept)
                    token, best = challenge(token, best, kept, tile, noise)
                first += TILES
                if (first >= tiles) & ((token < 0) & (draft >= 0)):
                    first, draft = 0, -1
            tl.store(destination, tl.cast(token, token_ids.dtype.element_ty))
        request += tl.num_programs(0)
