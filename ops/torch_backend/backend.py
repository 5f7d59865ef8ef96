"""Holds the back end's entry points, which lay out the rows, apply a rule and build the result."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.ops import noise
from ascend_spec.ops.interface import (
    FLOAT32_MAX,
    GREEDY_BELOW,
    Batch,
    DraftDistributions,
    Edits,
    Fault,
    VerifyResult,
)
from ascend_spec.ops.torch_backend import rules
from ascend_spec.ops.torch_backend.draws import draw
from ascend_spec.ops.torch_backend.edits import edited_logits, mask_in_place
from ascend_spec.ops.torch_backend.rejection import Rejection, RejectionWithQ
from ascend_spec.ops.torch_backend.rows import RowParams, RowTable
from ascend_spec.ops.torch_backend.scan import Scan

_WARMEST_GREEDY = float(np.nextafter(np.float32(GREEDY_BELOW), np.float32(0)))


class TorchBackend:
    """Implements `Backend` with torch operators, on any device."""

    name = "torch"

    def summarise(self, logits: Tensor, batch: Batch) -> Tensor:
        params, invalid = RowParams.of(batch), _invalid_parameters(batch)
        scans = (Scan(rows, params) for rows in logits.unbind(1))
        summaries = [_summary(found, batch, _drawable(found, invalid)) for found in scans]
        return torch.stack(summaries, dim=1)

    def sample_draft(
        self, logits: Tensor, batch: Batch, step: int | Tensor
    ) -> tuple[Tensor, Tensor]:
        found, vocab = Scan(logits, RowParams.of(batch)), logits.shape[1]
        if batch.hints.all_greedy:
            tokens = found.best
        elif batch.method == "coupled":
            key = noise.keys(batch.seeds, batch.positions + step)
            tokens = _picks(found, noise.make_exp_noise(key, noise.Stream.COUPLED, vocab), batch)
        else:
            key = noise.keys(batch.seeds, batch.positions)
            exp_noise = noise.make_exp_noise(key, noise.Stream.DRAFT, vocab, step)
            tokens = _picks(found, exp_noise, batch)
        drawable = _drawable(found, _invalid_parameters(batch))
        return torch.where(drawable, tokens, -1), _summary(found, batch, drawable)

    def verify(
        self,
        logits: Tensor,
        cu_num_logits: Tensor | None,
        draft_token_ids: Tensor,
        batch: Batch,
        q: DraftDistributions | None,
        *,
        edits: Edits | None = None,
        coupled: Tensor | None = None,
        filler: int = -1,
        token_dtype: torch.dtype = torch.int64,
    ) -> VerifyResult:
        if edits is not None:
            logits = edited_logits(logits, draft_token_ids, edits)
        num_reqs, max_drafts = draft_token_ids.shape
        table = RowTable(logits, cu_num_logits, num_reqs, max_drafts + 1)
        invalid, missing = _invalid_parameters(batch), draft_token_ids < 0
        if table.counts is not None:
            invalid |= table.counts[:, 0] < 1
            missing |= table.steps[1:] >= table.counts
        missing = missing.float().cumsum(1).bool()  # A gap also ends the drafts after it.
        drafts = pad(draft_token_ids.long().masked_fill(missing, -1), (0, 1), value=-1)

        found = Scan(logits, RowParams.of(batch)[table.owners])
        max_logits = table.of(found.max_logit)
        q = q if max_drafts else None
        kept, last = _decide(found, table, max_logits, drafts, batch, q, coupled)

        has_nan = max_logits.isnan()
        has_nan[:, 1:].masked_fill_(missing, False)
        fault = max_logits.gather(1, kept)[:, 0].isneginf().int()  # 1 is `Fault.ALL_MASKED`.
        fault.masked_fill_(has_nan.any(1), Fault.NAN).masked_fill_(invalid, Fault.BAD_PARAMETER)
        failed = fault.bool()
        token_ids = drafts.scatter_(1, kept, last)
        token_ids.masked_fill_(table.steps > kept.masked_fill_(failed[:, None], -1), -1)
        token_ids = token_ids.to(token_dtype)
        if filler >= 0:
            token_ids[:, 0].masked_fill_(failed, filler)
        return VerifyResult(token_ids, kept[:, 0].clamp_(min=0), failed, fault)

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        mask_in_place(logits, rows, allowed)


def _decide(
    found: Scan,
    table: RowTable,
    max_logits: Tensor,
    drafts: Tensor,
    batch: Batch,
    q: DraftDistributions | None,
    coupled: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns how many drafts each request keeps, and the token that follows them, as [B, 1]."""

    def while_equal_to(picks_by_row: Tensor) -> tuple[Tensor, Tensor]:
        picks = table.of(picks_by_row)
        kept = rules.leading_true((picks == drafts) & (max_logits > -torch.inf))
        return kept, picks.gather(1, kept)

    def coupled_picks() -> Tensor:
        positions = (batch.positions - table.rows[:, 0])[table.owners].add_(table.indices)
        key = noise.keys(batch.seeds[table.owners], positions)
        exp_noise = noise.make_exp_noise(key, noise.Stream.COUPLED, found.logits.shape[1])
        return _picks(found, exp_noise, batch, table.owners)

    if batch.hints.all_greedy:
        return while_equal_to(found.best)
    if batch.method == "coupled":
        return while_equal_to(coupled_picks())
    parts = found, table, drafts
    kept, last = (Rejection(*parts) if q is None else RejectionWithQ(*parts, q)).run(batch)
    if batch.hints.none_greedy and coupled is None:
        return kept, last
    by_picks = batch.temperature[:, None] < GREEDY_BELOW
    if coupled is not None:
        by_picks |= coupled[:, None].bool()
    agreed, pick = while_equal_to(found.best if coupled is None else coupled_picks())
    return torch.where(by_picks, agreed, kept), torch.where(by_picks, pick, last)


def _picks(found: Scan, exp_noise: Tensor, batch: Batch, owners: Tensor | None = None) -> Tensor:
    """Returns the token that each row gives by itself: a draw, or the argmax if it is greedy."""
    drawn = draw(found, exp_noise)
    if batch.hints.none_greedy:
        return drawn
    greedy = batch.temperature < GREEDY_BELOW
    return torch.where(greedy if owners is None else greedy[owners], found.best, drawn)


def _invalid_parameters(batch: Batch) -> Tensor:
    """Returns [B] flags for the requests with a value that is out of range or against the hints.

    NaN is caught too, because it differs from its own clamp.
    """
    hints, temperature = batch.hints, batch.temperature
    coldest = GREEDY_BELOW if hints.none_greedy else 0
    warmest = _WARMEST_GREEDY if hints.all_greedy else FLOAT32_MAX
    invalid = (temperature.clamp(coldest, warmest) != temperature) | (batch.positions < 0)
    if batch.top_k is not None:
        invalid |= batch.top_k < 0
        if hints.max_top_k is not None:
            beyond = batch.top_k.clamp(1, hints.max_top_k) != batch.top_k
            invalid |= beyond & (temperature >= GREEDY_BELOW)
    if batch.top_p is not None:
        invalid |= (batch.top_p.clamp(max=1) != batch.top_p) | (batch.top_p <= 0)
    if batch.min_p is not None:
        invalid |= batch.min_p.clamp(0, 1) != batch.min_p
    return invalid


def _drawable(found: Scan, invalid: Tensor) -> Tensor:
    return (found.max_logit > -torch.inf).masked_fill_(invalid, False)


def _summary(found: Scan, batch: Batch, drawable: Tensor) -> Tensor:
    """Returns the [B, 3] summaries, with a sum_exp of 0 where no draft is sampled from the row."""
    if batch.hints.all_greedy:
        return pad(found.max_logit[:, None], (0, 2))
    _, threshold, sum_exp, _ = found.softmax.table.unbind(1)
    sampled = drawable & (batch.temperature >= GREEDY_BELOW)
    return torch.stack([found.max_logit, threshold, torch.where(sampled, sum_exp, 0.0)], dim=1)
