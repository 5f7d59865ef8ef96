"""Draws a draft from each request's one row, and keeps its q for the verification.

A row has no edits. Greedy and coupled drafts need no q, so only a sum_exp of 0 is kept for them.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    FLOAT32_MAX,
    GREEDY_BELOW,
    INF,
    SCAN_WIDTH,
    SHARED_STEP,
    TILE,
    at_most,
    first_equal,
    has,
    kept_weights,
    kernel,
    load_padded,
    max_or_nan,
    row_at,
)
from ascend_spec.ops.triton_backend.draws import TILES, begin_draw, challenge, take_tile
from ascend_spec.ops.triton_backend.noise import (
    COUPLED_STREAM,
    DRAFT_STREAM,
    PER_STEP,
    noise_parts,
    store_noise,
)
from ascend_spec.ops.triton_backend.request_params import is_coupled, parameters_valid
from ascend_spec.ops.triton_backend.row_stats import (
    MAX_LOGIT,
    SUM_EXP,
    THRESHOLD,
    best_tile,
    exp_noise,
    offsets_of,
    span_maxima,
)
from ascend_spec.ops.triton_backend.scan import reduce_spans
from ascend_spec.ops.triton_backend.search import summary_of


@triton.jit
def _step_of(request: tl.tensor, steps: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return tl.load(steps + tl.where(has(flags, SHARED_STEP), 0, request))


@kernel
def draft_scan_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    num_reqs: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    coupled: tl.tensor,
    steps: tl.tensor,
    q_logits: tl.tensor,  # out
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    row_stats: tl.tensor,  # out
    stats_stride: tl.tensor,
    flags: tl.tensor,
) -> None:
    """Does what `scan_kernel` does, and copies the logits to q while it has them."""
    core, cores = tl.program_id(0), tl.num_programs(0)
    pieces, parts = tl.cdiv(vocab, SCAN_WIDTH), noise_parts(vocab, num_reqs)
    masses_at, maxima_at, totals_at = offsets_of(vocab)
    for item in range(core, num_reqs * pieces, cores):
        request, piece = item // pieces, item % pieces
        ids = piece * SCAN_WIDTH + tl.arange(0, SCAN_WIDTH)
        temperature = tl.load(temperatures + request)
        x = tl.load(row_at(logits, request, row_stride) + ids, mask=ids < vocab, other=-INF)
        keeps_q = tl.where(is_coupled(request, coupled, flags), 0, q_depth) > 0
        if keeps_q & (temperature >= GREEDY_BELOW):
            q_row = tl.load(q_slots + request) * q_depth + _step_of(request, steps, flags)
            tl.store(row_at(q_logits, q_row, vocab) + ids, x, mask=ids < vocab)
        stats = row_at(row_stats, request, stats_stride)
        reduce_spans(x.to(tl.float32), stats, masses_at, maxima_at, totals_at, piece, temperature)

    for item in range(cores - 1 - core, num_reqs * parts, cores):
        request = item // parts
        if tl.load(temperatures + request) >= GREEDY_BELOW:
            step, couples = _step_of(request, steps, flags), is_coupled(request, coupled, flags)
            position = tl.load(positions + request) + tl.where(couples, step, 0)
            counter = tl.where(couples, COUPLED_STREAM, step.to(tl.int32) * PER_STEP + DRAFT_STREAM)
            stats, seed = row_at(row_stats, request, stats_stride), tl.load(seeds + request)
            store_noise(stats, vocab, item % parts, parts, seed, position, counter)


@kernel
def draft_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    num_reqs: tl.tensor,
    temperatures: tl.tensor,
    positions: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    max_top_k: tl.tensor,
    coupled: tl.tensor,
    steps: tl.tensor,
    q_summaries: tl.tensor,  # out
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    row_stats: tl.tensor,
    stats_stride: tl.tensor,
    filler: tl.tensor,
    token_ids: tl.tensor,  # out
    flags: tl.tensor,
) -> None:
    request = tl.program_id(0)
    while request < num_reqs:
        source = row_at(logits, request, row_stride)
        stats = row_at(row_stats, request, stats_stride)
        temperature = tl.load(temperatures + request)
        token, max_logit, threshold, sum_exp = -1, 0.0, 0.0, 0.0
        if temperature >= GREEDY_BELOW:
            max_logit, threshold, sum_exp = summary_of(source, stats, vocab, temperature, flags)
            best, noise = 0.0, exp_noise(stats, vocab)
            for first in range(0, tl.where(max_logit > -INF, tl.cdiv(vocab, TILE), 0), TILES):
                bound, scales, left, taken = begin_draw(
                    stats, noise, vocab, first, max_logit, threshold, temperature
                )
                while bound > best:
                    tile, bound, left, taken = take_tile(
                        bound, scales, left, taken, stats, noise, vocab, first, threshold
                    )
                    x = load_padded(source, tile * TILE, vocab, -INF, TILE)
                    kept = kept_weights(x, max_logit, threshold, temperature)
                    token, best = challenge(token, best, kept, tile, noise)
        else:
            maxima = span_maxima(stats, vocab)
            max_logit = max_or_nan(maxima, 0)
            if max_logit > -INF:
                at = best_tile(stats, maxima, max_logit)
                x = load_padded(source, at, vocab, -INF, TILE)
                token = at + first_equal(x, max_logit, TILE)

        valid = parameters_valid(
            request, temperature, positions, top_ks, top_ps, min_ps, max_top_k, flags
        )
        is_drawn = valid & (token >= 0)
        tl.store(token_ids + request, tl.where(is_drawn, token, filler).to(tl.int64))
        if q_depth > 0:
            q_row = tl.load(q_slots + request) * q_depth + _step_of(request, steps, flags)
            summary = row_at(q_summaries, q_row, 3)
            sum_exp = tl.where(is_coupled(request, coupled, flags), 0.0, sum_exp)
            tl.store(summary + MAX_LOGIT, at_most(max_logit, FLOAT32_MAX))
            tl.store(summary + THRESHOLD, threshold)
            tl.store(summary + SUM_EXP, tl.where(is_drawn, sum_exp, 0.0))
        request += tl.num_programs(0)
