"""Reads all logits once, and writes each tile's largest logit and its mass relative to that."""

import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    GREEDY_BELOW,
    INF,
    SPAN,
    TILE,
    kernel,
    load_padded,
    max_or_nan,
    row_at,
    weights,
)
from ascend_spec.ops.triton_backend.edits import edit_of, places_of, read
from ascend_spec.ops.triton_backend.request_params import rows_of

EDITED_SPAN = tl.constexpr(1024)  # Penalties need many vectors.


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
    # Edited rows have a launch of their own, as their branches keep loads from running ahead.
    EDITED_ROWS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = EDITED_SPAN if EDITED_ROWS else SPAN
    spans = tl.cdiv(vocab, WIDTH)
    for item in range(tl.program_id(0), num_reqs * rows_per_req * spans, tl.num_programs(0)):
        request = item // spans // rows_per_req
        step = item // spans % rows_per_req
        first = item % spans * WIDTH
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
        copy, slot = places_of(edit, flags)
        if (step < count) & ((tl.maximum(copy, slot) >= 0) == EDITED_ROWS):
            row = start + step
            source = row_at(logits, row, row_stride)
            if EDITED_ROWS:
                flat = read(
                    source, first, vocab, edit, copies, counts, prompts, before, step, flags, WIDTH
                )
            else:
                flat = load_padded(source, first, vocab, -INF, WIDTH)
            values = tl.reshape(flat, (WIDTH // TILE, TILE))
            tiles = first // TILE + tl.arange(0, WIDTH // TILE)
            maxima = max_or_nan(values, 1)
            tl.store(row_at(tile_maxima, row, num_tiles) + tiles, maxima, tiles < num_tiles)
            temperature = tl.load(temperatures + request)
            if temperature >= GREEDY_BELOW:
                masses = tl.sum(weights(values, maxima[:, None], temperature), 1)
                tl.store(row_at(tile_masses, row, num_tiles) + tiles, masses, tiles < num_tiles)
