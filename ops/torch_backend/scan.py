"""The pass over all rows of logits, which leaves a few numbers for each row and for each tile."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_spec.ops.torch_backend import filters, tiles
from ascend_spec.ops.torch_backend.rows import RowParams, weigh_in_place, weights


@dataclass(frozen=True, eq=False)
class Scan:
    best: Tensor  # [rows]: the greedy token
    summary: Tensor  # [rows, 3]: peak, cut, total; the peak of a row with NaN is NaN
    tile_masses: Tensor | None  # [rows, tiles], where they came at no cost

    def masses_of(self, logits: Tensor, rows: Tensor | None, temperature: Tensor) -> Tensor:
        """The kept mass of each tile in some rows, or in all."""
        if self.tile_masses is not None:
            return self.tile_masses if rows is None else self.tile_masses[rows]

        def masses(chunk: slice) -> list[Tensor]:
            at = chunk if rows is None else rows[chunk]
            values = logits[chunk] if rows is None else logits.index_select(0, rows[chunk])
            peak, cut, _ = self.summary[at].split(1, dim=1)
            return [tiles.per_tile(torch.sum, weights(values, peak, temperature[chunk], cut))]

        return tiles.by_chunk(masses, len(temperature), logits)[0]


def scan(logits: Tensor, params: RowParams) -> Scan:
    if params.top_k is None and params.top_p is None and not params.hints.all_greedy:
        tile_peaks, masses = tiles.by_chunk(
            lambda rows: _weigh(logits[rows], params[rows]), len(logits), logits
        )
        peak = tile_peaks.amax(1, keepdim=True)
        summary = [peak, filters.min_p_cut(peak, params), masses.sum(1, keepdim=True)]
        return Scan(tiles.argmax(logits, tile_peaks), torch.cat(summary, dim=1), masses)

    tile_peaks = tiles.peaks(logits)
    peak, best = tile_peaks.amax(1, keepdim=True), tiles.argmax(logits, tile_peaks)
    if params.hints.all_greedy:
        return Scan(best, torch.nn.functional.pad(peak, (0, 2)), None)
    cut, total, kept = filters.apply(logits, tile_peaks, peak, params)
    return Scan(best, torch.cat([peak, cut, total], dim=1), kept)


def _weigh(logits: Tensor, params: RowParams) -> tuple[Tensor, Tensor]:
    """Each tile's peak and mass, for rows with no filter but min-p."""
    values = logits.to(torch.float32, copy=True)
    tile_peaks = tiles.per_tile(torch.amax, values)
    peak = tile_peaks.amax(1, keepdim=True)
    cut = filters.min_p_cut(peak, params) if params.filtered else None
    weight = weigh_in_place(values, peak, params.temperature, cut)
    return tile_peaks, tiles.per_tile(torch.sum, weight)
