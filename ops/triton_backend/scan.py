"""Reads all logits once, and reduces each tile and each span to its largest logit and its mass.

The cores share the rows piece by piece. They also share the noise for the draws that follow, which
would take one core as long as a request's logits take all.
"""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    GREEDY_BELOW,
    INF,
    SCAN_WIDTH,
    SPAN,
    SPAN_TILES,
    TILE,
    at_most,
    finite,
    kernel,
    load_padded,
    row_at,
    weights,
)
from ascend_spec.ops.triton_backend.edits import edit_of, is_edited, read
from ascend_spec.ops.triton_backend.noise import (
    COUPLED_STREAM,
    RECOVER_STREAM,
    noise_parts,
    store_noise,
)
from ascend_spec.ops.triton_backend.request_params import is_coupled, rows_of
from ascend_spec.ops.triton_backend.row_stats import TILE_MAXIMA, offsets_of


@triton.jit
def reduce_spans(
    x: tl.tensor,
    stats: tl.tensor,
    masses_at: tl.tensor,  # These three are from `offsets_of`.
    maxima_at: tl.tensor,
    totals_at: tl.tensor,
    piece: tl.tensor,  # The place of `x` in its row, in units of its own length.
    temperature: tl.tensor,
    COUNTS_INF: tl.constexpr = False,  # If not, a +inf makes its mass infinite, which saves a pass.
) -> None:
    """Stores the statistics of one or two spans of logits.

    With two, no value passes through the scalar unit, so the next load need not wait.
    """
    COUNT: tl.constexpr = x.shape[0] // SPAN
    spans = piece * COUNT + tl.arange(0, COUNT)
    tiles = piece * (COUNT * SPAN_TILES) + tl.arange(0, COUNT * SPAN_TILES)
    values = tl.reshape(x, (COUNT * SPAN_TILES, TILE))
    maxima = tl.max(values, 1)
    by_span = tl.reshape(maxima, (COUNT, SPAN_TILES))
    of_spans = tl.max(by_span, 1)
    if temperature < GREEDY_BELOW:
        totals = tl.sum(tl.reshape(tl.abs(x), (COUNT, SPAN)), 1)
    else:
        gaps = values - finite(maxima)[:, None]
        if COUNTS_INF:
            gaps = at_most(gaps, 0.0) / temperature
        elif temperature != 1:
            gaps /= temperature
        masses = tl.reshape(tl.sum(tl.exp(gaps), 1), (COUNT, SPAN_TILES))
        masses *= weights(by_span, of_spans[:, None], temperature)
        totals = tl.sum(masses, 1)
        tl.store(stats + masses_at + tiles, tl.reshape(masses, (COUNT * SPAN_TILES,)))
        tl.store(stats + totals_at + spans, totals)
    tl.store(stats + TILE_MAXIMA + tiles, maxima)
    # Not every device's maximum shows NaN. A sum does, and any other sum adds 0 here.
    tl.store(stats + maxima_at + spans, of_spans + at_most(totals, 0.0))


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
    seeds: tl.tensor,
    positions: tl.tensor,
    coupled: tl.tensor,
    draws_per_req: tl.tensor,  # 0 if nothing is drawn; more than 1 only under `coupled`.
    edits: tl.tensor,
    row_stats: tl.tensor,  # out
    stats_stride: tl.tensor,
    flags: tl.tensor,
) -> None:
    """Scans the rows that have no edits, and makes the noise for all."""
    core, cores = tl.program_id(0), tl.num_programs(0)
    pieces, parts = tl.cdiv(vocab, SCAN_WIDTH), noise_parts(vocab, num_reqs * draws_per_req)
    masses_at, maxima_at, totals_at = offsets_of(vocab)
    for item in range(core, num_reqs * rows_per_req * pieces, cores):
        request, step = item // pieces // rows_per_req, item // pieces % rows_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        if step < tl.where(is_edited(request, edits, flags), 0, count):
            row, piece = start + step, item % pieces
            source, stats = row_at(logits, row, row_stride), row_at(row_stats, row, stats_stride)
            x = load_padded(source, piece * SCAN_WIDTH, vocab, -INF, SCAN_WIDTH)
            temperature = tl.load(temperatures + request)
            reduce_spans(x, stats, masses_at, maxima_at, totals_at, piece, temperature)

    # From the last core down, as those have had the fewest pieces.
    for item in range(cores - 1 - core, num_reqs * draws_per_req * parts, cores):
        request, step = item // parts // draws_per_req, item // parts % draws_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        couples = is_coupled(request, coupled, flags)
        is_sampled = tl.load(temperatures + request) >= GREEDY_BELOW
        if (is_sampled & (step < count)) & (couples | (step == 0)):
            seed, position = tl.load(seeds + request), tl.load(positions + request) + step
            counter = tl.where(couples, COUPLED_STREAM, RECOVER_STREAM)
            stats = row_at(row_stats, start + step, stats_stride)
            store_noise(stats, vocab, item % parts, parts, seed, position, counter)


@kernel
def edited_scan_kernel(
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
    row_stats: tl.tensor,  # out
    stats_stride: tl.tensor,
    flags: tl.tensor,
) -> None:
    """Scans the other rows, whose branches would keep the loads of all from running ahead."""
    item, spans = tl.program_id(0), tl.cdiv(vocab, SPAN)
    masses_at, maxima_at, totals_at = offsets_of(vocab)
    while item < num_reqs * rows_per_req * spans:
        request, step = item // spans // rows_per_req, item // spans % rows_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        if is_edited(request, edits, flags) & (step < count):
            row, span = start + step, item % spans
            source, stats = row_at(logits, row, row_stride), row_at(row_stats, row, stats_stride)
            edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
            first = span * SPAN
            x = read(source, first, vocab, edit, copies, counts, prompts, before, step, flags, SPAN)
            temperature = tl.load(temperatures + request)
            reduce_spans(x, stats, masses_at, maxima_at, totals_at, span, temperature, True)
        item += tl.num_programs(0)
