"""Decides a step with sampled requests: how many drafts each keeps, and the token after them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_spec.ops import noise
from ascend_spec.ops.interface import FLOAT32_MAX, Batch, DraftDistributions
from ascend_spec.ops.torch_backend import filters, rules
from ascend_spec.ops.torch_backend.keys import keys_at
from ascend_spec.ops.torch_backend.recovery import Distributions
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
        key = _row_keys(batch, table, batch.positions[:, None] + table.steps)
        stats = row_stats(logits, params, noise.make_exp_noise(key, noise.Stream.COUPLED, vocab))
        max_logits, picks = table.of(stats.max_logit), table.of(stats.token)
        kept = rules.while_equal(picks, drafts, max_logits)
        return Decision(max_logits, kept, picks.gather(1, kept))

    by_request, noise_by_row = RowParams.of(batch), None
    # Without a q or a sort, one pass over the weights gives every row's draw.
    draws_all = q is None and coupled is None and not filters.sorts(params, vocab)
    by_picks, count = by_request.greedy, len(table.steps)
    if coupled is None:
        key = keys_at(batch, batch.positions[:, None])[:, 0]
        uniforms, exp_noise = noise.for_rejection(key, count, vocab, None)
        noise_by_row = exp_noise[table.owners] if draws_all else None
    else:
        couples = coupled[:, None].bool()
        by_picks = couples if by_picks is None else by_picks | couples
        key = _row_keys(batch, table, batch.positions[:, None] + table.steps * couples)
        uniforms, noise_by_row = noise.for_rejection(key, count, vocab, coupled[table.owners])
        uniforms, exp_noise = table.first_rows(uniforms), table.first_rows(noise_by_row)

    if draws_all:
        stats, rows = row_stats(logits, params, noise_by_row, table.by_row(drafts)), None
        p = ratio = table.of(stats.p_of_draft)
        if table.counts is not None:  # A request's last columns show rows of the next.
            p.masked_fill_(drafts < 0, 0)
    else:
        logits = logits.contiguous()  # On an NPU, each index would make its own copy.
        stats = row_stats(logits, params, noise_by_row)
        rows = Distributions(logits, stats, q, drafts, table, by_request)
        p, ratio = rows.scores()

    chain = None
    if batch.method == "block" and count > 1:
        # NaN here is 0 / 0. A row with no mass ends the block, and fails a request that gets there.
        p.masked_fill_(p.isnan(), 0)  # A 310P has no `nan_to_num`.
        if q is not None:
            ratio = ratio.masked_fill_(ratio.isnan(), 0).clamp_(max=FLOAT32_MAX)
        chain = rules.block_survival(ratio)
        surplus = chain * (1 - p)
        surplus = rows.surplus(chain, surplus) if rows else surplus
        kept = rules.block(chain[:, 1:], surplus[:, 1:], uniforms[:, :-1])
    else:
        kept = rules.standard(ratio, uniforms)

    max_logits = table.of(stats.max_logit)
    if by_picks is not None:
        picks = table.of(stats.token)
        kept = torch.where(by_picks, rules.while_equal(picks, drafts, max_logits), kept)
    if rows is None:
        return Decision(max_logits, kept, table.of(stats.token).gather(1, kept))
    last = rows.last_token(kept, chain, exp_noise)
    if by_picks is not None:
        last = torch.where(by_picks, picks.gather(1, kept), last)
    return Decision(max_logits, kept, last)


def _row_keys(batch: Batch, table: RowTable, positions: Tensor) -> Tensor:
    """Returns each row's key, for [B, K + 1] positions."""
    keys = keys_at(batch, positions).flatten(0, 1)
    return keys if table.counts is None else keys[table.places]
