"""Draws the token after a rejected sampled draft: sums max(w p - q, 0) by tile, then draws."""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    INF,
    MAX_LOGIT,
    Q_SUMMARY,
    STATS_PER_ROW,
    SUM_EXP,
    SURPLUS,
    THRESHOLD,
    TILE,
    TILES,
    TOKEN,
    first_equal,
    kept_weights,
    kernel,
    load_padded,
    row_at,
)
from ascend_spec.ops.triton_backend.draws import (
    RECOVER_STREAM,
    gumbel_argmax,
    gumbel_scores,
    make_exp_noise,
    make_key,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import rows_of
from ascend_spec.ops.triton_backend.rules import residual_weight

SPAN = tl.constexpr(2048)  # Half of the scan's, as it holds both p and q.


@triton.jit
def _probabilities(x: tl.tensor, summary: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    max_logit, threshold = tl.load(summary + MAX_LOGIT), tl.load(summary + THRESHOLD)
    return kept_weights(x, max_logit, threshold, temperature) * (1 / tl.load(summary + SUM_EXP))


@triton.jit
def _residual(
    x: tl.tensor, q_x: tl.tensor, stats: tl.tensor, weight: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    p = _probabilities(x, stats, temperature)
    surplus = p * weight - _probabilities(q_x, stats + Q_SUMMARY, temperature)
    return tl.where(surplus > 0, surplus, 0.0)


@kernel
def residual_kernel(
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
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    row_stats: tl.tensor,
    tile_masses: tl.tensor,  # out
    num_tiles: tl.tensor,
    flags: tl.tensor,
) -> None:
    spans = tl.cdiv(vocab, SPAN)
    for item in range(tl.program_id(0), num_reqs * rows_per_req * spans, tl.num_programs(0)):
        request = item // spans // rows_per_req
        step = item // spans % rows_per_req
        span = item % spans
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        if step < count - 1:
            weight = residual_weight(row_at(row_stats, start, STATS_PER_ROW), step, flags)
            if weight > 0:
                row = start + step
                source = row_at(logits, row, row_stride)
                stats = row_at(row_stats, row, STATS_PER_ROW)
                q_row = row_at(q_logits, tl.load(q_slots + request) * q_depth + step, vocab)
                temperature, first = tl.load(temperatures + request), span * SPAN
                edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
                x = read(
                    source, first, vocab, edit, copies, counts, prompts, before, step, flags, SPAN
                )
                q_x = load_padded(q_row, first, vocab, -INF, SPAN)
                values = _residual(x, q_x, stats, weight, temperature)
                masses = tl.sum(tl.reshape(values, (SPAN // TILE, TILE)), 1)
                tiles = first // TILE + tl.arange(0, SPAN // TILE)
                tl.store(row_at(tile_masses, row, num_tiles) + tiles, masses, tiles < num_tiles)


@triton.jit
def _draw_tile(
    tile_masses: tl.tensor, num_tiles: tl.tensor, key0: tl.tensor, key1: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile drawn by its mass, the noise for its tokens, and the mass of all tiles."""
    tile, lane_noise, total, best = 0, tl.zeros((TILE,), tl.float32), 0.0, -1.0
    for first in range(0, num_tiles, TILES):
        masses = load_padded(tile_masses, first, num_tiles, 0.0, TILES)
        exp_noise, lane_noise = make_exp_noise(key0, key1, RECOVER_STREAM, first, TILES)
        scores = gumbel_scores(masses, exp_noise)
        score = tl.max(scores, 0)
        tile = tl.where(score > best, first + first_equal(scores, score, TILES), tile)
        total, best = total + tl.sum(masses, 0), tl.maximum(best, score)
    return tile, lane_noise, total


@kernel
def recovered_tokens_kernel(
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
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    q_logits: tl.tensor,
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    row_stats: tl.tensor,  # in; out: the surplus, and the token unless the residual is empty
    tile_masses: tl.tensor,
    num_tiles: tl.tensor,
    flags: tl.tensor,
) -> None:
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        key0, key1 = make_key(tl.load(seeds + request), tl.load(positions + request))
        temperature = tl.load(temperatures + request)
        for step in range(count - 1):
            weight = residual_weight(row_at(row_stats, start, STATS_PER_ROW), step, flags)
            if weight > 0:
                row = start + step
                source = row_at(logits, row, row_stride)
                stats = row_at(row_stats, row, STATS_PER_ROW)
                q_row = row_at(q_logits, tl.load(q_slots + request) * q_depth + step, vocab)
                masses = row_at(tile_masses, row, num_tiles)
                tile, lane_noise, surplus = _draw_tile(masses, num_tiles, key0, key1)
                first = tile * TILE
                edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
                x = read(
                    source, first, vocab, edit, copies, counts, prompts, before, step, flags, TILE
                )
                q_x = load_padded(q_row, first, vocab, -INF, TILE)
                near = _residual(x, q_x, stats, weight, temperature)
                token = first + gumbel_argmax(near, lane_noise, TILE)
                tl.store(stats + SURPLUS, surplus)
                if tl.max(near, 0) > 0:
                    tl.store(stats + TOKEN, token.to(tl.float32))
