"""Scores drafts by their rows' summaries, and works with the residual max(w p - q, 0)."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.ops.interface import DraftDistributions
from ascend_spec.ops.torch_backend.forms import flat_places, real, store
from ascend_spec.ops.torch_backend.rows import RowParams, RowTable
from ascend_spec.ops.torch_backend.softmax import Softmax
from ascend_spec.ops.torch_backend.stats import TRACE, RowStats, draw
from ascend_spec.ops.torch_backend.tiles import as_tiles, by_chunk, indices

Places = tuple[Tensor, Tensor]  # Requests and columns, in one shape.


class Distributions:
    """Holds a step's p and, if there is one, its q. Column i of [B, K + 1] is about draft i.

    The two lie along a first axis, so that one operator serves both.
    """

    def __init__(
        self,
        logits: Tensor,
        stats: RowStats,
        q: DraftDistributions | None,
        drafts: Tensor,
        table: RowTable,
        params: RowParams,  # By request.
    ) -> None:
        self._logits, self._q, self._table, self._params = logits, q, table, params
        self._token_ids = drafts.clamp(0, logits.shape[1] - 1)
        self._is_draft = drafts == self._token_ids
        self._summaries = table.grouped(stats.summaries())[None]
        self._is_sampled: Tensor | None = None
        if q is not None:
            depth = min(q.logits.shape[1], len(table.steps) - 1)
            steps = _steps_of_q(len(table.steps), depth, logits.device)
            self._slots, self._steps = torch.broadcast_tensors(q.slots.long()[:, None], steps)
            of_q = q.summaries[self._slots, self._steps]
            self._summaries = torch.cat([self._summaries, of_q[None]])
            self._is_sampled = (of_q[..., 2] > 0) & self._is_draft
            if depth < len(table.steps) - 1:
                self._is_sampled.masked_fill_(table.steps >= depth, False)

    def scores(self) -> tuple[Tensor, Tensor]:
        """Returns each draft's p, and its p / q. q is 1 for a draft that was not sampled."""
        logits = self._logits[self._table.rows, self._token_ids][None]
        if self._q is not None:
            of_q = self._q.logits[self._slots, self._steps, self._token_ids]
            logits = torch.cat([logits, of_q[None]])
        weights = self._weights(logits[..., None], self._summaries, slice(None))
        both = weights[..., 0].div_(self._summaries[..., 2])
        p = torch.where(self._is_draft, both[0], real(0.0, both.device))
        if self._is_sampled is None:
            return p, p
        return p, torch.where(self._is_sampled, (p / both[1]).masked_fill_(both[1] == 0, 0), p)

    def surplus(self, chain: Tensor, other: Tensor) -> Tensor:
        """Returns the residual's mass in the columns 1..K-1, and `other` where there is no q."""
        if self._is_sampled is None or chain.shape[1] == 2:
            return other

        def sums(chunk: slice) -> list[Tensor]:
            requests = indices(len(chain), chain.device)[chunk, None]
            at = torch.broadcast_tensors(requests, self._table.steps[1:-1])
            return [self._masses(chunk, at, chain)[1].sum(2)]

        inner = by_chunk(sums, len(chain), 2 * chain.shape[1] * self._logits.shape[1])[0]
        sum_exp = self._summaries[0, ..., 2]
        surplus = pad(inner, (1, 1)).mul_(chain).div_(sum_exp)
        return torch.where(self._is_sampled & (sum_exp > 0) & (chain > 0), surplus, other)

    def last_token(self, kept: Tensor, chain: Tensor | None, exp_noise: Tensor) -> Tensor:
        """Draws from the residual in column `kept`, or from p if rounding has left that empty."""
        is_fixed = self._is_draft
        if self._is_sampled is not None:
            is_fixed = is_fixed > self._is_sampled  # "And not", in one launch.

        def tokens(chunk: slice) -> list[Tensor]:
            at = indices(len(kept), kept.device)[chunk, None], kept[chunk]
            both = self._masses(chunk, at, chain)[:, :, 0]
            p, draft = both[0], flat_places(self._token_ids[at], both.shape[2])
            store(p.view(-1), draft, p.view(-1)[draft].masked_fill_(is_fixed[at], TRACE))
            tiled = as_tiles(both.flatten(0, 1))  # The rows of p, and then any of the residual.
            masses, rows = tiled.sum(2), indices(len(p), p.device)[:, None]
            if self._is_sampled is not None:
                is_left = self._is_sampled[at] & (masses[len(p) :].amax(1, keepdim=True) > 0)
                rows = torch.where(is_left, indices(2 * len(p), p.device)[len(p) :, None], rows)
                masses = masses[rows[:, 0]]
            return [draw(masses, lambda tile: tiled[rows, tile][:, 0], exp_noise[chunk])]

        return by_chunk(tokens, len(kept), 2 * self._logits.shape[1])[0]

    def _masses(self, chunk: slice, at: Places, chain: Tensor | None) -> Tensor:
        """Returns p and then any residual, as [1 or 2, requests, columns, V in whole tiles].

        Both are scaled so that p's largest is 1.
        """
        logits = self._logits[self._table.rows[at]][None]
        summaries = self._summaries[:, at[0], at[1]]
        if self._q is not None:
            slots = self._slots[chunk, :1].expand_as(at[0])
            logits = torch.cat([logits, self._q.logits[slots, self._steps[at]][None]])
        padded = as_tiles(logits.flatten(0, 2)).view(*logits.shape[:3], -1)
        both = self._weights(padded, summaries, chunk)
        if self._q is not None:
            p_sum, q_sum = summaries[..., 2:]
            scale = p_sum / (q_sum if chain is None else q_sum * chain[at][..., None])
            torch.addcmul(both[0], both[1], scale, value=-1, out=both[1]).clamp_(min=0)
        return both

    def _weights(self, logits: Tensor, summaries: Tensor, requests: slice) -> Tensor:
        finite_max, threshold, _ = summaries.split(1, dim=-1)
        divisor, kept = self._params.divisor, threshold if self._params.is_filtered else None
        temperature = None if divisor is None else divisor[requests, None]
        return Softmax(finite_max, temperature, kept).weights(logits)


@cache
def _steps_of_q(columns: int, depth: int, device: torch.device) -> Tensor:
    """Returns each column's step. Those that have no q repeat the last that has one."""
    return torch.tensor([min(step, depth - 1) for step in range(columns)], device=device)
