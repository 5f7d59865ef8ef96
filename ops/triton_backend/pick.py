"""Draws the target's own token from each row of the requests under `coupled`."""

import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    GREEDY_BELOW,
    INF,
    TILE,
    kept_weights,
    kernel,
    row_at,
)
from ascend_spec.ops.triton_backend.draws import TILES, begin_draw, challenge, take_tile
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import is_coupled, rows_of
from ascend_spec.ops.triton_backend.row_stats import MAX_LOGIT, TOKEN, exp_noise
from ascend_spec.ops.triton_backend.search import summary_of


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
    coupled: tl.tensor,
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    row_stats: tl.tensor,  # in; out: the largest logit and the token
    stats_stride: tl.tensor,
    flags: tl.tensor,
) -> None:
    item = tl.program_id(0)
    while item < num_reqs * rows_per_req:
        request, step = item // rows_per_req, item % rows_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        temperature = tl.load(temperatures + request)
        if is_coupled(request, coupled, flags) & ((step < count) & (temperature >= GREEDY_BELOW)):
            row = start + step
            source, stats = row_at(logits, row, row_stride), row_at(row_stats, row, stats_stride)
            edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
            max_logit, threshold, _ = summary_of(source, stats, vocab, temperature, flags)
            token, best, noise = -1, 0.0, exp_noise(stats, vocab)
            for first in range(0, tl.where(max_logit > -INF, tl.cdiv(vocab, TILE), 0), TILES):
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
                    token, best = challenge(token, best, kept, tile, noise)
            tl.store(stats + MAX_LOGIT, max_logit)
            tl.store(stats + TOKEN, tl.cast(token, tl.float32))
        item += tl.num_programs(0)
