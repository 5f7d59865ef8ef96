"""Verification of sampled requests by rejection: `standard` and `block`."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ascend_spec.ops import noise
from ascend_spec.ops.interface import Batch, DraftDistributions
from ascend_spec.ops.torch_backend import rules, tiles
from ascend_spec.ops.torch_backend.draws import draw, draw_from
from ascend_spec.ops.torch_backend.rows import RowParams, probabilities
from ascend_spec.ops.torch_backend.scan import Scan


@dataclass(frozen=True, eq=False)
class Rejection:
    """One step's drafts beside the target's rows. Index i is the row that judges draft i."""

    logits: Tensor  # [rows, V]
    found: Scan
    rows: Tensor  # [B, K + 1]
    drafts: Tensor  # [B, K + 1], -1 from the first missing draft on
    params: RowParams  # per request
    q: DraftDistributions | None

    @cached_property
    def summaries(self) -> Tensor:
        return self.found.summary[self.rows]

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """How many drafts each request keeps, and the token that follows them."""
        key = noise.keys(batch.seeds, batch.positions)
        max_drafts = self.drafts.shape[1] - 1
        num_accepted = torch.zeros_like(batch.seeds)
        survival = torch.ones_like(batch.temperature)
        if max_drafts:
            p, q = self._draft_probabilities()
            uniforms = noise.uniforms(key, noise.Stream.ACCEPT, max_drafts)
            if batch.method == "block":
                chain = rules.block_survival(p, q)
                num_accepted = rules.block(chain[:, 1:], self._surplus(chain, p), uniforms)
                survival = chain.gather(1, num_accepted[:, None])[:, 0]
            else:
                num_accepted = rules.standard(p, q, uniforms)
        return num_accepted, self._recovered_tokens(num_accepted, survival, key)

    def _draft_probabilities(self) -> tuple[Tensor, Tensor]:
        """p and q of each draft token, as [B, K]."""
        drafts, vocab = self.drafts[:, :-1], self.logits.shape[1]
        token_ids = drafts.clamp(0, vocab - 1)
        temperature, filtered = self.params.temperature[:, None], self.params.filtered

        def of_drafts(logits: Tensor, summaries: Tensor) -> Tensor:
            return probabilities(logits[..., None], summaries, temperature, filtered)[..., 0]

        p = of_drafts(self.logits[self.rows[:, :-1], token_ids], self.summaries[:, :-1])
        p = torch.where(drafts == token_ids, p, 0.0)
        if self.q is None:
            return p, torch.ones_like(p)
        slots, steps = self.q.slots[:, None], torch.arange(p.shape[1], device=p.device)
        summaries = self.q.summaries[slots, steps]
        q = of_drafts(self.q.logits[slots, steps, token_ids], summaries)
        return p, torch.where(summaries[..., 2] > 0, q, 1.0)

    def _surplus(self, chain: Tensor, p: Tensor) -> Tensor:
        """The mass of max(w p - q, 0) in the rows 1..K, as [B, K]."""
        surplus = chain[:, 1:].clone()
        if self.q is None:
            surplus[:, :-1] *= 1 - p[:, 1:]
            return surplus
        for step in range(1, p.shape[1]):
            index = torch.full_like(self.q.slots, step, dtype=torch.int64)
            for chunk in tiles.chunks(len(index), self.logits):
                target = self._target(chunk, index)
                residual = self._residual(target.mul_(chain[chunk, step, None]), chunk, index)
                surplus[chunk, step - 1] = residual.sum(1)
        # A row with no mass ends the block, so that the request fails if it gets there.
        return torch.where(self.summaries[:, 1:, 2] > 0, surplus, chain[:, 1:])

    def _recovered_tokens(self, index: Tensor, survival: Tensor, key: Tensor) -> Tensor:
        """One draw per request from max(w p - q, 0) at `index`; the bonus token has q = 0."""
        vocab = self.logits.shape[1]
        clocks = noise.race_clocks(key, noise.Stream.RECOVER, vocab)
        if self.q is None:
            row, rejected = (
                self.rows.gather(1, index[:, None]),
                self.drafts.gather(1, index[:, None]),
            )
            token = draw(
                self.logits, self.found, row[:, 0], self.params.temperature, clocks, rejected
            )
            # Only the rejected draft had mass, which rounding alone can bring about.
            return torch.where(token < 0, rejected[:, 0], token)
        tokens = torch.empty_like(index)
        for chunk in tiles.chunks(len(index), self.logits):
            target = self._target(chunk, index)
            residual = self._residual(target * survival[chunk, None], chunk, index)
            empty = residual.amax(1, keepdim=True) <= 0
            tokens[chunk] = draw_from(residual.add_(target.mul_(empty)), clocks[chunk])
        return tokens

    def _target(self, chunk: slice, index: Tensor) -> Tensor:
        """p at each request's `index`, as [requests, V]."""
        at = (torch.arange(len(index), device=index.device)[chunk], index[chunk])
        logits = self.logits.index_select(0, self.rows[at])
        temperature = self.params.temperature[chunk]
        return probabilities(logits, self.summaries[at], temperature, self.params.filtered)

    def _residual(self, target: Tensor, chunk: slice, index: Tensor) -> Tensor:
        """max(target - q, 0) at each request's `index`, in place."""
        vocab = target.shape[1]
        draft = self.drafts[chunk].gather(1, index[chunk, None])
        token_id = draft.clamp(0, vocab - 1)
        assert self.q is not None
        at = (self.q.slots[chunk], index[chunk].clamp(max=self.drafts.shape[1] - 2))
        summary = self.q.summaries[at]
        sampled = (draft >= 0) & (summary[:, 2:] > 0)
        temperature = self.params.temperature[chunk]
        q = probabilities(self.q.logits[at], summary, temperature, self.params.filtered)
        # Masked rather than multiplied: an unused row may hold NaN.
        target.sub_(q.masked_fill_(~sampled, 0)).clamp_(min=0)
        one_hot = (draft == token_id) & ~sampled
        return target.scatter_(1, token_id, target.gather(1, token_id).masked_fill_(one_hot, 0))
