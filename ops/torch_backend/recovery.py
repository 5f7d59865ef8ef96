"""Handles drafts that were sampled: their q, and the residual max(w p - q, 0)."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.ops.interface import DraftDistributions
from ascend_spec.ops.torch_backend.rows import RowParams, RowTable
from ascend_spec.ops.torch_backend.softmax import Softmax
from ascend_spec.ops.torch_backend.stats import RowStats, draw
from ascend_spec.ops.torch_backend.tiles import as_tiles, by_chunk, indices, read_tiles

Places = tuple[Tensor | slice, Tensor | slice]  # Requests and columns.


class SampledDrafts:
    """Holds the q of a step's drafts. Column i of a [B, K + 1] tensor is about draft i."""

    def __init__(
        self, q: DraftDistributions, drafts: Tensor, table: RowTable, ignored: Tensor | None
    ) -> None:
        """Treats the drafts of the `ignored` requests [B, 1] as not sampled."""
        self._logits = q.logits
        # The columns that have no q repeat the last that has one.
        depth = min(q.logits.shape[1], len(table.steps) - 1)
        steps = table.steps.clamp(max=depth - 1)
        self._slots, self._steps = torch.broadcast_tensors(q.slots.long()[:, None], steps)
        self._summaries = q.summaries[self._slots, self._steps]
        self._token_ids = drafts.clamp(0, q.logits.shape[2] - 1)
        self.is_sampled = (self._summaries[..., 2] > 0) & (drafts == self._token_ids)
        if depth < len(table.steps) - 1:
            self.is_sampled.masked_fill_(table.steps >= depth, False)
        if ignored is not None:
            self.is_sampled.masked_fill_(ignored, False)

    def ratio(self, p: Tensor, params: RowParams) -> Tensor:
        """Returns p / q of each draft, where q is 1 for one that was not sampled."""
        logits = self._logits[self._slots, self._steps, self._token_ids]
        temperature, filtered = params.temperature[:, None], _is_filtered(params)
        q = _probabilities(logits[..., None], self._summaries, temperature, filtered)[..., 0]
        return torch.where(self.is_sampled, (p / q).masked_fill_(q == 0, 0), p)

    def at(self, places: Places) -> tuple[Tensor, Tensor]:
        """Returns the logits and the summaries of these drafts."""
        return self._logits[self._slots[places], self._steps[places]], self._summaries[places]


class Residuals:
    """Works out max(w p - q, 0) for a step's sampled drafts."""

    def __init__(
        self,
        drafts: SampledDrafts,
        logits: Tensor,
        table: RowTable,
        params: RowParams,
        stats: RowStats,
    ) -> None:
        self._drafts, self._logits, self._table, self._params = drafts, logits, table, params
        self._summaries = stats.summaries()

    def surplus(self, chain: Tensor, other: Tensor) -> Tensor:
        """Returns the residual's mass in the columns 1..K-1, and `other` where there is none."""
        if chain.shape[1] == 2:
            return other

        def sums(chunk: slice) -> list[Tensor]:
            return [self._residual((chunk, slice(1, -1)), chain).sum((2, 3))]

        inner = by_chunk(sums, len(chain), chain.shape[1] * self._logits.shape[1])[0]
        has_p = self._table.of(self._summaries[:, 2:]) > 0
        return torch.where(self._drafts.is_sampled & has_p, pad(inner, (1, 1)), other)

    def recovered_token(
        self, kept: Tensor, chain: Tensor | None, exp_noise: Tensor, other: Tensor
    ) -> Tensor:
        """Draws from the residual in column `kept`. Where there is none, it returns `other`."""

        def tokens(chunk: slice) -> list[Tensor]:
            at = indices(len(kept), kept.device)[chunk, None], kept[chunk]
            residual = self._residual(at, chain)[:, 0]
            masses = residual.sum(2)
            token = draw(masses, partial(read_tiles, residual), exp_noise[chunk])
            is_drawn = self._drafts.is_sampled[at] & (masses.amax(1, keepdim=True) > 0)
            return [torch.where(is_drawn, token, other[chunk])]

        return by_chunk(tokens, len(kept), 2 * self._logits.shape[1])[0]

    def _residual(self, at: Places, chain: Tensor | None) -> Tensor:
        """Returns it as [requests, columns, tiles, TILE], for the requests and columns in `at`."""
        rows = self._table.rows[at]
        temperature, filtered = self._params.temperature[rows], _is_filtered(self._params)

        def probabilities(logits: Tensor, summaries: Tensor) -> Tensor:
            tiled = as_tiles(logits.flatten(0, 1)).unflatten(0, rows.shape)
            flat = _probabilities(tiled.flatten(2), summaries, temperature, filtered)
            return flat.view(tiled.shape)

        p = probabilities(self._logits[rows], self._summaries[rows])
        if chain is not None:
            p.mul_(chain[at][..., None, None])
        q = probabilities(*self._drafts.at(at))
        return p.sub_(q).clamp_(min=0)


def _is_filtered(params: RowParams) -> bool:
    return not (params.top_k is None and params.top_p is None and params.min_p is None)


def _probabilities(
    logits: Tensor, summaries: Tensor, temperature: Tensor, filtered: bool
) -> Tensor:
    max_logit, threshold, sum_exp = summaries.split(1, dim=-1)
    softmax = Softmax.of(max_logit, temperature, threshold if filtered else None)
    return softmax.weights(logits).div_(sum_exp)
