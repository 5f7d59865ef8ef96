"""The pass over all rows of logits, which leaves a few numbers for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_spec.ops.torch_backend import filters, tiles
from ascend_spec.ops.torch_backend.rows import RowParams, weights


@dataclass(frozen=True, eq=False)
class Scan:
    best: Tensor  # [rows]: the greedy token
    drawn: Tensor  # [rows]: the winner of the race, where clocks were given; else the greedy token
    summary: Tensor  # [rows, 3]: peak, cut, total; the peak of a row with NaN is NaN


def scan(logits: Tensor, params: RowParams, clocks: Tensor | None = None) -> Scan:
    parts = [
        _scan_chunk(logits[rows], params[rows], None if clocks is None else clocks[rows])
        for rows in tiles.chunks(*logits.shape)
    ]
    return Scan(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))


def _scan_chunk(
    logits: Tensor, params: RowParams, clocks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    tile_peaks = tiles.per_tile(torch.amax, logits).float()
    peak = tile_peaks.amax(1, keepdim=True)
    best = tiles.argmax(logits, tile_peaks)
    if params.hints.all_greedy:
        return best, best, torch.nn.functional.pad(peak, (0, 2))

    if params.top_k is None and params.top_p is None:
        cut, total = filters.min_p_cut(peak, params), None
    else:
        cut, total = filters.cut_and_total(logits, tile_peaks, peak, params)
    drawn = best
    if total is None or clocks is not None:
        weight = weights(logits, peak, params.temperature, cut if params.filtered else None)
        if total is None:
            total = weight.sum(1, keepdim=True)
        if clocks is not None:
            drawn = tiles.race(weight, clocks)
    return best, drawn, torch.cat([peak, cut, total], dim=1)
