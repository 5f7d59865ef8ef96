"""Verifies sampled requests by rejection, under the `standard` and `block` rules."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ascend_spec.ops import noise
from ascend_spec.ops.interface import FLOAT32_MAX, Batch, DraftDistributions
from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import draws, rules, tiles
from ascend_spec.ops.torch_backend.rows import Index, RowTable, Softmax
from ascend_spec.ops.torch_backend.scan import Scan

# This share of p is added to each residual. It decides a draw only if rounding left nothing else.
_TRACE = 2.0**-64


@dataclass(frozen=True, eq=False)
class Rejection:
    """Verifies drafts that were not sampled. Column i of a [B, K + 1] tensor is about draft i."""

    found: Scan
    table: RowTable
    drafts: Tensor  # [B, K + 1], -1 from the first missing draft on

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns how many drafts each request keeps, and the token after them, as [B, 1]."""
        key, rows_per_req = noise.keys(batch.seeds, batch.positions), self.drafts.shape[1]
        uniforms, exp_noise = noise.for_rejection(key, rows_per_req, self.found.logits.shape[1])
        if batch.method != "block" or rows_per_req == 1:
            kept = rules.standard(self._ratio(), uniforms)
            return kept, self._recovered_token(kept, None, exp_noise)
        # NaN here is 0 / 0, as in a row with no mass.
        chain = rules.block_survival(self._ratio().nan_to_num(0.0))
        # A row with no mass ends the block, so that the request fails if it gets there.
        surplus = torch.where(
            self._target.sum_exp[:, 1:, 0] > 0, self._surplus(chain), chain[:, 1:]
        )
        kept = rules.block(chain[:, 1:], surplus, uniforms[:, :-1], self.table.steps[1:])
        return kept, self._recovered_token(kept, chain, exp_noise)

    @cached_property
    def _target(self) -> Softmax:
        return Softmax(self.table.of(self.found.softmax.table), self.found.softmax.filtered)

    @cached_property
    def _token_ids(self) -> Tensor:
        return self.drafts.clamp(0, self.found.logits.shape[1] - 1)

    @cached_property
    def _is_token(self) -> Tensor:
        return self.drafts == self._token_ids

    @cached_property
    def _p(self) -> Tensor:
        logits = self.found.logits[self.table.rows, self._token_ids]
        p = self._target.weights(logits[..., None]).div_(self._target.sum_exp)
        return p[..., 0].mul_(self._is_token)

    def _ratio(self) -> Tensor:
        """Returns p / q of each draft."""
        return self._p

    def _surplus(self, chain: Tensor) -> Tensor:
        """Returns the mass of max(w p - q, 0) in the rows 1..K."""
        return chain[:, 1:] * (1 - self._p[:, 1:])

    def _recovered_token(self, kept: Tensor, chain: Tensor | None, exp_noise: Tensor) -> Tensor:
        """Draws from p without the rejected draft. Only that draft's tile is weighed again."""
        logits, row = self.found.logits, self.table.rows.gather(1, kept)
        rejected, target = self.drafts.gather(1, kept), self.found.softmax[row[:, 0]]
        lanes = tiles.indices(min(TILE, logits.shape[1]), logits.device)

        def weigh(tile: Tensor) -> Tensor:
            weights = target.weights(tiles.read_tiles(logits, tile, -torch.inf, row))
            return weights.masked_fill_(lanes == torch.sub(rejected, tile, alpha=TILE), 0)

        its_tile = self._token_ids.gather(1, kept) // TILE
        masses = self.found.masses_of(row[:, 0])
        masses.scatter_(1, its_tile, weigh(its_tile).sum(1, keepdim=True))
        tile = draws.winning_tile(masses, exp_noise)
        score, lane = weigh(tile).div_(exp_noise[:, :TILE]).max(1, keepdim=True)
        # Only the rejected draft had mass, which rounding alone can bring about.
        return torch.where(score > 0, lane.add_(tile, alpha=TILE), rejected)


@dataclass(frozen=True, eq=False)
class RejectionWithQ(Rejection):
    """Verifies a batch in which any draft may have been sampled."""

    q: DraftDistributions

    @cached_property
    def _q_at(self) -> tuple[Tensor, Tensor]:
        """Returns the slot and step of each q.

        The last column has no draft, and repeats its neighbour.
        """
        return self.q.slots[:, None], self.table.steps.clamp(max=len(self.table.steps) - 2)

    @cached_property
    def _drafter(self) -> Softmax:
        """Returns each draft's q. A sum_exp of 0 marks a draft that is missing or not sampled."""
        table = torch.cat([self.q.summaries[self._q_at], self._target.table[..., 3:]], dim=2)
        table[..., 0].clamp_(max=FLOAT32_MAX)
        table[..., 2].mul_(self._is_token)
        return Softmax(table, self._target.filtered)

    @cached_property
    def _one_hot(self) -> Tensor:
        """Returns 1 for each draft that was not sampled, and 0 for the others."""
        return torch.gt(self._is_token, self._drafter.sum_exp[..., 0].bool()).float()

    def _ratio(self) -> Tensor:
        logits = self.q.logits[(*self._q_at, self._token_ids)]
        q = _probabilities(self._drafter, logits[..., None])[..., 0].add_(self._one_hot)
        return (self._p / q).masked_fill_(q == 0, 0)

    def _surplus(self, chain: Tensor) -> Tensor:
        (num_reqs, rows_per_req), vocab = chain.shape, self.found.logits.shape[1]
        if rows_per_req == 2:
            return chain[:, 1:]

        def sums(chunk: slice) -> list[Tensor]:
            return [self._residual((chunk, slice(1, -1)), chain)[0].sum(2)]

        inner = tiles.by_chunk(sums, num_reqs, rows_per_req * vocab)[0]
        return torch.cat([inner, chain[:, -1:]], dim=1)

    def _recovered_token(self, kept: Tensor, chain: Tensor | None, exp_noise: Tensor) -> Tensor:
        """Draws from max(w p - q, 0). The bonus token has q = 0."""

        def tokens(chunk: slice) -> list[Tensor]:
            at = self.table.indices[: len(kept)][chunk], kept[chunk, 0]
            residual, target = self._residual(at, chain)
            return [draws.draw_from(residual.add_(target, alpha=_TRACE), exp_noise[chunk])]

        return tiles.by_chunk(tokens, len(kept), 2 * self.found.logits.shape[1])[0][:, None]

    def _residual(self, at: Index, chain: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns max(w p - q, 0) and w p, at the requests and columns in `at`."""
        target = self._target[at]
        p = target.weights(self.found.logits[self.table.rows[at]]).div_(target.sum_exp)
        if chain is not None:
            p.mul_(chain[at][..., None])
        slots, steps = torch.broadcast_tensors(*self._q_at)
        q = _probabilities(self._drafter[at], self.q.logits[slots[at], steps[at]])
        q.scatter_add_(-1, self._token_ids[at][..., None], self._one_hot[at][..., None])
        return torch.sub(p, q, out=q).clamp_(min=0), p


def _probabilities(drafter: Softmax, logits: Tensor) -> Tensor:
    """Returns q for `logits`. It is 0 where sum_exp is 0, whatever the row holds."""
    return drafter.weights(logits).div_(drafter.sum_exp).nan_to_num_(0.0, posinf=0.0)
