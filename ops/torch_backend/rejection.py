"""Decides a step with sampled requests: how many drafts each keeps, and the token after them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_spec.ops import noise
from ascend_spec.ops.interface import FLOAT32_MAX, Batch, DraftDistributions
from ascend_spec.ops.torch_backend import rules
from ascend_spec.ops.torch_backend.recovery import Residuals, SampledDrafts
from ascend_spec.ops.torch_backend.rows import RowParams, RowTable
from ascend_spec.ops.torch_backend.stats import row_stats


class Decision(NamedTuple):
    max_logits: Tensor  # [B, K + 1]
    kept: Tensor  # [B, 1]
    last: Tensor  # [B, 1]


def decide(
    logits: Tensor,
    table: RowTable,
    drafts: Tensor,  # [B, K + 1]; column i is about draft i, and the last holds -1.
    batch: Batch,
    q: DraftDistributions | None,
    coupled: Tensor | None,
) -> Decision:
    params, vocab = RowParams.of(batch, table), logits.shape[1]
    if batch.method == "coupled":
        key = _keys(params, table, batch.positions[:, None] + table.steps)
        stats = row_stats(logits, params, noise.make_exp_noise(key, noise.Stream.COUPLED, vocab))
        max_logits, picks = table.of(stats.max_logit), table.of(stats.token)
        kept = rules.while_equal(picks, drafts, max_logits)
        return Decision(max_logits, kept, picks.gather(1, kept))

    by_request, positions = RowParams.of(batch), batch.positions[:, None].expand_as(drafts)
    by_picks, keeps_draft, streams = by_request.greedy, None, None
    if coupled is not None:
        couples = coupled[:, None].bool()
        by_picks = couples if by_picks is None else by_picks | couples
        positions, streams = positions + table.steps * couples, coupled[table.owners]
        keeps_draft = couples.expand_as(drafts)
    key = _keys(params, table, positions)
    uniforms, exp_noise = noise.for_rejection(key, len(table.steps), vocab, streams)
    uniforms = table.first_rows(uniforms)
    sampled = q and SampledDrafts(q, drafts, table, by_picks if coupled is not None else None)
    if sampled:
        keeps_draft = sampled.is_sampled if keeps_draft is None else sampled.is_sampled | couples
    keeps_draft = None if keeps_draft is None else table.by_row(keeps_draft)
    stats = row_stats(logits, params, exp_noise, table.by_row(drafts), keeps_draft)
    max_logits, picks, p = map(table.of, (stats.max_logit, stats.token, stats.p_of_draft))
    if table.counts is not None:  # A request's last columns show rows of the next.
        p.masked_fill_(drafts < 0, 0)

    by_block = batch.method == "block" and len(table.steps) > 1
    if by_block:
        # NaN here is 0 / 0. A row with no mass ends the block, and fails a request that gets there.
        p.masked_fill_(p.isnan(), 0)  # A 310P has no `nan_to_num`.

    ratio, chain = sampled.ratio(p, by_request) if sampled else p, None
    residuals = sampled and Residuals(sampled, logits, table, params, stats)
    if by_block:
        chain = rules.block_survival(ratio.clamp(max=FLOAT32_MAX) if sampled else ratio)
        surplus = chain * (1 - p)
        if residuals:
            surplus = residuals.surplus(chain, surplus)
        kept = rules.block(chain[:, 1:], surplus[:, 1:], uniforms[:, :-1])
    else:
        kept = rules.standard(ratio, uniforms)
    if by_picks is not None:
        kept = torch.where(by_picks, rules.while_equal(picks, drafts, max_logits), kept)
    last = picks.gather(1, kept)
    if residuals:
        last = residuals.recovered_token(kept, chain, table.first_rows(exp_noise), last)
    return Decision(max_logits, kept, last)


def _keys(params: RowParams, table: RowTable, positions: Tensor) -> Tensor:
    """Returns each row's key, for [B, K + 1] positions."""
    return noise.keys(params.seeds, positions if table.counts is None else table.by_row(positions))
