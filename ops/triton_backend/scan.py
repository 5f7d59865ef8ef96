"""Reads all logits once, and writes each tile's largest logit and its mass relative to that."""

import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    GREEDY_BELOW,
    SPAN,
    SPAN_TILES,
    TILE,
    is_nan,
    kernel,
    nan_if,
    row_at,
    weights,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.requests import rows_of


@kernel
def scan_kernel(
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
    tile_maxima: tl.tensor,  # out: NaN for a tile that holds one
    tile_masses: tl.tensor,  # out: for sampled requests
    num_tiles: tl.tensor,
    flags: tl.tensor,
) -> None:
    spans = num_tiles // SPAN_TILES
    for item in range(tl.program_id(0), num_reqs * rows_per_req * spans, tl.num_programs(0)):
        request = item // spans // rows_per_req
        step = item // spans % rows_per_req
        span = item % spans
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        if step < count:
            row = start + step
            source, first = row_at(logits, row, row_stride), span * SPAN
            edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
            flat = read(
                source, first, vocab, edit, copies, counts, prompts, before, step, flags, SPAN
            )
            values = tl.reshape(flat, (SPAN_TILES, TILE))
            tiles = span * SPAN_TILES + tl.arange(0, SPAN_TILES)
            maxima = tl.max(values, 1)
            any_nan = tl.max(tl.where(is_nan(values), 1.0, 0.0), 1) > 0
            tl.store(row_at(tile_maxima, row, num_tiles) + tiles, nan_if(any_nan, maxima))
            temperature = tl.load(temperatures + request)
            if temperature >= GREEDY_BELOW:
                masses = tl.sum(weights(values, maxima[:, None], temperature), 1)
                tl.store(row_at(tile_masses, row, num_tiles) + tiles, masses)
