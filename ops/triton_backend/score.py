"""Gives each sampled row its summary, and its draft's probabilities under p and q."""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    FLOAT32_MAX,
    GREEDY_BELOW,
    INF,
    TILE,
    at_most,
    is_lane,
    kept_weights,
    kernel,
    row_at,
)
from ascend_spec.ops.triton_backend.edits import edit_of, read
from ascend_spec.ops.triton_backend.request_params import is_coupled, rows_of
from ascend_spec.ops.triton_backend.row_stats import (
    IS_SAMPLED,
    MAX_LOGIT,
    P_OF_DRAFT,
    Q_OF_DRAFT,
    SCORES,
    SUM_EXP,
    THRESHOLD,
    probabilities,
)
from ascend_spec.ops.triton_backend.search import summary_of


@triton.jit
def _put(scores: tl.tensor, field: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.where(is_lane(field, SCORES), value, scores)


@kernel
def score_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    bounds: tl.tensor,
    num_reqs: tl.tensor,
    rows_per_req: tl.tensor,
    num_rows: tl.tensor,
    temperatures: tl.tensor,
    coupled: tl.tensor,
    drafts: tl.tensor,
    edits: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    q_logits: tl.tensor,
    q_summaries: tl.tensor,
    q_slots: tl.tensor,
    q_depth: tl.tensor,
    row_stats: tl.tensor,  # in; out: the scores
    stats_stride: tl.tensor,
    flags: tl.tensor,
) -> None:
    item = tl.program_id(0)
    while item < num_reqs * rows_per_req:
        request, step = item // rows_per_req, item % rows_per_req
        start, count = rows_of(request, bounds, rows_per_req, num_rows, flags)
        temperature = tl.load(temperatures + request)
        if step < tl.where(is_coupled(request, coupled, flags), 0, count):
            row = start + step
            source, stats = row_at(logits, row, row_stride), row_at(row_stats, row, stats_stride)
            max_logit, threshold, sum_exp = 0.0, -INF, 0.0
            if temperature >= GREEDY_BELOW:
                max_logit, threshold, sum_exp = summary_of(source, stats, vocab, temperature, flags)
            scores = _put(
                tl.zeros((SCORES,), tl.float32), MAX_LOGIT, at_most(max_logit, FLOAT32_MAX)
            )
            scores = _put(_put(scores, THRESHOLD, threshold), SUM_EXP, sum_exp)

            edit, before = edit_of(request, edits), drafts + request * (rows_per_req - 1)
            draft, p, q = -1, 0.0, 1.0
            if (step < count - 1) & (sum_exp > 0):
                draft = tl.load(before + step)
            if (draft >= 0) & (draft < vocab):
                at = draft // TILE * TILE
                x = read(
                    source, at, vocab, edit, copies, counts, prompts, before, step, flags, TILE
                )
                logit = tl.max(tl.where(is_lane(draft - at, TILE), x, -INF), 0)
                p = kept_weights(logit, max_logit, threshold, temperature) * (1 / sum_exp)
                if step < q_depth:
                    q_row = tl.load(q_slots + request) * q_depth + step
                    summary = row_at(q_summaries, q_row, 3)
                    logit = tl.load(row_at(q_logits, q_row, vocab) + draft).to(tl.float32)
                    is_sampled = tl.load(summary + SUM_EXP) > 0
                    q = tl.where(is_sampled, probabilities(logit, summary, temperature), 1.0)
                    scores = _put(scores, IS_SAMPLED, tl.where(is_sampled, 1.0, 0.0))
            scores = _put(_put(scores, P_OF_DRAFT, p), Q_OF_DRAFT, q)
            tl.store(stats + tl.arange(0, SCORES), scores)
        item += tl.num_programs(0)
