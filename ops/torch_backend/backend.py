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
    Contexts,
    DraftDistributions,
    Edits,
    Fault,
    VerifyResult,
)
from ascend_spec.ops.torch_backend import lookup, rules
from ascend_spec.ops.torch_backend.drafting import draft_noise, keep
from ascend_spec.ops.torch_backend.edits import edited_logits, mask_in_place
from ascend_spec.ops.torch_backend.forms import constant, flat_places, integer, real, store
from ascend_spec.ops.torch_backend.rejection import Decision, decide
from ascend_spec.ops.torch_backend.rows import RowParams, RowTable
from ascend_spec.ops.torch_backend.stats import RowStats, row_stats

_WARMEST_GREEDY = float(np.nextafter(np.float32(GREEDY_BELOW), np.float32(0)))


class TorchBackend:
    """Implements `Backend` with torch operators, on any device."""

    name = "torch"

    def summarise(self, logits: Tensor, batch: Batch) -> Tensor:
        params, invalid = RowParams.of(batch), _invalid_parameters(batch)
        found = (row_stats(rows, params) for rows in logits.unbind(1))
        summaries = (_summaries(s, _drawable(s.max_logit, invalid), params.greedy) for s in found)
        return torch.stack([*summaries], dim=1)

    def sample_draft(
        self,
        logits: Tensor,
        batch: Batch,
        step: int | Tensor,
        q: DraftDistributions | None = None,
        *,
        coupled: Tensor | None = None,
        filler: int = -1,
    ) -> Tensor:
        params, vocab = RowParams.of(batch), logits.shape[1]
        if batch.hints.all_greedy:
            max_logit, token = logits.max(1, keepdim=True)
            zeros = real(0.0, logits.device).expand_as(token)
            stats = RowStats(max_logit, zeros, zeros, token=token)
        else:
            if batch.hints.may_skip_filter is True:
                params = params.without_a_sort
            stats = row_stats(logits, params, draft_noise(batch, step, vocab, coupled))
        drawable = _drawable(stats.max_logit, _invalid_parameters(batch))
        if q is not None:
            has_no_q = params.greedy
            if batch.method == "coupled":
                has_no_q = drawable.new_full(drawable.shape, True)
            elif coupled is not None:
                couples = coupled[:, None].bool()
                has_no_q = couples if has_no_q is None else has_no_q | couples
            keep(q, batch, step, logits, _summaries(stats, drawable, has_no_q))
        assert stats.token is not None
        return torch.where(drawable, stats.token, integer(filler, logits.device))[:, 0]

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
        repeatable: bool = True,
    ) -> VerifyResult:
        if edits is not None:
            logits = edited_logits(logits, draft_token_ids, edits)
        num_reqs, max_drafts = draft_token_ids.shape
        table = RowTable(logits, cu_num_logits, num_reqs, max_drafts + 1)
        invalid = _invalid_parameters(batch)
        if draft_token_ids.dtype != torch.int32:
            draft_token_ids = draft_token_ids.clamp(-1, noise.MAX_VOCAB).int()
        drafts = pad(draft_token_ids, (0, 1), value=-1)
        if table.counts is not None:
            invalid = table.counts < 1 if invalid is None else invalid | (table.counts < 1)
            drafts.masked_fill_(table.steps >= table.counts - 1, -1)

        if batch.hints.all_greedy:
            max_logits, picks = map(table.of, logits.max(1, keepdim=True))
            kept = rules.while_equal(picks, drafts, max_logits)
            decision = Decision(max_logits, kept, picks.gather(1, kept))
        else:
            decision = decide(logits, table, drafts, batch, q if max_drafts else None, coupled)

        fault, (_, kept, last) = _faults(decision, drafts, invalid), decision
        failed = fault.bool()
        kept = torch.where(failed, constant(0, kept), kept)
        last = last.int().masked_fill_(failed, filler)
        store(drafts.view(-1), flat_places(kept, max_drafts + 1), last)
        token_ids = drafts.masked_fill_(table.steps > kept, -1).to(token_dtype)
        return VerifyResult(token_ids, kept[:, 0], failed[:, 0], fault[:, 0])

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        mask_in_place(logits, rows, allowed)

    def look_up(
        self,
        contexts: Contexts,
        slots: Tensor,
        token_ids: Tensor,
        drafts: Tensor,
        num_lookups: int,
        may_replace: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if not num_lookups and may_replace is None:
            lookup.extend(contexts, slots, token_ids, drafts[:, :0])
            return drafts, None
        lengths = lookup.extend(contexts, slots, token_ids, drafts)
        found, replaced = lookup.followed_by_lookups(
            contexts, slots, lengths, drafts, num_lookups, may_replace
        )
        return found, None if may_replace is None else replaced


def _faults(decision: Decision, drafts: Tensor, invalid: Tensor | None) -> Tensor:
    """Returns each request's `Fault`, as [B, 1]."""
    max_logit, has_nan = decision.max_logits.gather(1, decision.kept), decision.max_logits.isnan()
    # 1 is `Fault.ALL_MASKED`.
    fault = torch.eq(max_logit, -torch.inf, out=torch.empty_like(max_logit, dtype=torch.int32))
    # The rows after a missing draft are not the request's, so NaN counts only if it comes first.
    first = rules.first_true(torch.logical_or, has_nan, drafts < 0)
    # As bytes, since an NPU gathers flags on its AI CPU.
    fault.masked_fill_(has_nan.view(torch.int8).gather(1, first).view(torch.bool), Fault.NAN)
    return fault if invalid is None else fault.masked_fill_(invalid, Fault.BAD_PARAMETER)


def _invalid_parameters(batch: Batch) -> Tensor | None:
    """Returns [B, 1] flags for the requests with a value that is out of range or against the hints.

    NaN is caught too, because it differs from its own clamp.
    """
    if batch.memo is not None:
        return None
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
    return invalid[:, None]


def _drawable(max_logit: Tensor, invalid: Tensor | None) -> Tensor:
    drawable = max_logit >= torch.finfo(max_logit.dtype).min  # CANN does `> -inf` in fp64.
    return drawable if invalid is None else drawable.masked_fill_(invalid, False)


def _summaries(stats: RowStats, drawable: Tensor, left_out: Tensor | None) -> Tensor:
    """Returns the [B, 3] summaries, with a sum_exp of 0 in the rows that are not sampled."""
    sampled = drawable if left_out is None else drawable > left_out  # "And not", in one launch.
    sum_exp = torch.where(sampled, stats.sum_exp, real(0.0, sampled.device))
    return stats._replace(sum_exp=sum_exp).summaries()
