"""Writes each row's statistics, with the token that the request would emit if it stopped there.

The scan's masses include what a threshold drops, so they are only upper bounds on the tiles'
Gumbel-max scores. Tiles are read in the order of those bounds until no other can win, which as a
rule takes one or two.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    DRAFTING,
    FILTERED,
    GREEDY_BELOW,
    INF,
    MAX_LOGIT,
    P_OF_DRAFT,
    Q_OF_DRAFT,
    Q_SUMMARY,
    STATS_PER_ROW,
    SUM_EXP,
    SURPLUS,
    THRESHOLD,
    TILE,
    TOKEN,
    UNIFORM,
    first_equal,
    folded_maxima,
    has,
    is_lane,
    kept_weights,
    kernel,
    load_padded,
    max_or_nan,
    row_at,
    weights,
)
from ascend_spec.ops.triton_backend.draws import (
    ACCEPT_STREAM,
    COUPLED_STREAM,
    DRAFT_STREAM,
    PER_STEP,
    RECOVER_STREAM,
    gumbel_argmax,
    gumbel_scores,
    make_exp_noise,
    make_key,
    uniforms,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import is_coupled, rows_of
from ascend_spec.ops.triton_backend.search import found_threshold

TILES = tl.constexpr(1024)  # Fewer than in other kernels, as this one holds many vectors.


@triton.jit
def _put(stats: tl.tensor, field: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.where(is_lane(field, STATS_PER_ROW), value, stats)


@triton.jit
def _q_of_draft(
    draft_logit: tl.tensor, summary: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the draft's probability under q, or 1 if it was not sampled, and q's summary."""
    max_logit = tl.load(summary + MAX_LOGIT)
    threshold = tl.load(summary + THRESHOLD)
    sum_exp = tl.load(summary + SUM_EXP)
    logit = tl.load(draft_logit).to(tl.float32)
    q = kept_weights(logit, max_logit, threshold, temperature) * (1 / sum_exp)
    return tl.where(sum_exp > 0, q, 1.0), max_logit, threshold, sum_exp


@triton.jit
def _noise_of(
    seed: tl.tensor, position: tl.tensor, step: tl.tensor, couples: tl.tensor, flags: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the two words of the key for a row's draw, and the draw's first counter."""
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
    num_reqs: tl.tensor,
    rows_per_req: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    coupled: tl.tensor,
    steps: tl.tensor,  # The draft step of each request's first row.
    shared_step: tl.tensor,  # If at least 0, it takes the place of `steps`.
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    q_logits: tl.tensor,
    q_summaries: tl.tensor,
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    tile_maxima: tl.tensor,
    tile_masses: tl.tensor,
    num_tiles: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    row_stats: tl.tensor,  # in, from the filter; out
    flags: tl.tensor,
) -> None:
    for item in range(tl.program_id(0), num_reqs * rows_per_req, tl.num_programs(0)):
        request, step = item // rows_per_req, item % rows_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        if step < count:
            row = start + step
            source = row_at(logits, row, row_stride)
            destination = row_at(row_stats, row, STATS_PER_ROW)
            temperature = tl.load(temperatures + request)
            its_maxima = row_at(tile_maxima, row, num_tiles)
            its_masses = row_at(tile_masses, row, num_tiles)
            max_logit = max_or_nan(folded_maxima(its_maxima, num_tiles, TILES), 0)
            sampled = (temperature >= GREEDY_BELOW) & (max_logit > -INF)
            threshold, sum_exp = -INF, 0.0
            if has(flags, FILTERED) & sampled:
                threshold, sum_exp = found_threshold(destination, sums, parts, row)

            edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
            draft = -1
            if (step < count - 1) & ((flags & DRAFTING) == 0):
                draft = tl.load(before + step)
            in_range = tl.minimum(tl.maximum(draft, 0), vocab - 1)
            stats = _put(tl.zeros((STATS_PER_ROW,), tl.float32), Q_OF_DRAFT, 1.0)
            q_sum_exp, couples = 0.0, is_coupled(request, coupled, flags)
            if (step < q_depth) & (tl.where(couples, -1, draft) >= 0):
                q_row = tl.load(q_slots + request) * q_depth + step
                q, q_max_logit, q_threshold, q_sum_exp = _q_of_draft(
                    row_at(q_logits, q_row, vocab) + in_range,
                    row_at(q_summaries, q_row, 3),
                    temperature,
                )
                stats = _put(stats, Q_OF_DRAFT, q)
                stats = _put(stats, Q_SUMMARY + MAX_LOGIT, q_max_logit)
                stats = _put(stats, Q_SUMMARY + THRESHOLD, q_threshold)

            # After a draft that was not sampled, the recovered token comes from p without it.
            keeps_draft = (couples | (q_sum_exp > 0)) | (draft != in_range)
            left_out = tl.where(keeps_draft, -1, draft)
            draft_step = step + tl.where(shared_step < 0, tl.load(steps + request), shared_step)
            seed, position = tl.load(seeds + request), tl.load(positions + request)
            key0, key1, counter = _noise_of(seed, position, draft_step, couples, flags)

            # If only the draft has mass, it is the token: rounding alone can have rejected it.
            token, best, at_draft, all_mass = left_out, -1.0, 0.0, 0.0
            for base in range(0, tl.where(sampled, num_tiles, 0), TILES):
                maxima = load_padded(its_maxima, base, num_tiles, -INF, TILES)
                masses = load_padded(its_masses, base, num_tiles, 0.0, TILES)
                masses *= weights(maxima, max_logit, temperature)
                all_mass += tl.sum(masses, 0)
                exp_noise, lane_noise = make_exp_noise(key0, key1, counter, base, TILES)
                left = gumbel_scores(tl.where(maxima >= threshold, masses, 0.0), exp_noise)
                # The draft's tile is read in any case, as it gives the draft's p.
                left = tl.where(is_lane(in_range // TILE - base, TILES), INF, left)
                bound = tl.max(left, 0)
                while bound > best:
                    tile = first_equal(left, bound, TILES)
                    at, here = (base + tile) * TILE, is_lane(tile, TILES)
                    x = read(
                        source, at, vocab, edit, copies, counts, prompts, before, step, flags, TILE
                    )
                    kept = kept_weights(x, max_logit, threshold, temperature)
                    at_draft += tl.sum(tl.where(is_lane(draft - at, TILE), kept, 0.0), 0)
                    kept = tl.where(is_lane(left_out - at, TILE), 0.0, kept)
                    its_noise = tl.sum(tl.where(here, exp_noise, 0.0), 0)
                    score = gumbel_scores(tl.sum(kept, 0), its_noise)
                    drawn = at + gumbel_argmax(kept, lane_noise, TILE)
                    token = tl.where(score > best, drawn, token)
                    left = tl.where(here, -1.0, left)
                    best, bound = tl.maximum(best, score), tl.max(left, 0)

            sum_exp = tl.where(has(flags, FILTERED), sum_exp, all_mass)
            stats = _put(stats, MAX_LOGIT, max_logit)
            stats = _put(stats, THRESHOLD, threshold)
            stats = _put(stats, SUM_EXP, sum_exp)
            stats = _put(stats, Q_SUMMARY + SUM_EXP, tl.where(sampled, q_sum_exp, 0.0))
            stats = _put(stats, P_OF_DRAFT, tl.where(sampled, at_draft * (1 / sum_exp), 0.0))
            stats = _put(stats, UNIFORM, uniforms(key0, key1, step + ACCEPT_STREAM))
            stats = _put(stats, TOKEN, tl.where(sampled, token, -1).to(tl.float32))
            tl.store(destination + tl.arange(0, STATS_PER_ROW), _put(stats, SURPLUS, -1.0))
