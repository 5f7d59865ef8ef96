"""Applies the acceptance rules of `torch_backend/rules.py` to the row statistics of one request."""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    BLOCK,
    P_OF_DRAFT,
    Q_OF_DRAFT,
    Q_SUMMARY,
    STATS_PER_ROW,
    SUM_EXP,
    SURPLUS,
    UNIFORM,
    has,
)


@triton.jit
def _survive(survival: tl.tensor, stats: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Returns the weight of p in the next row: `block`'s w, or whether `standard` gets there."""
    p, q = tl.load(stats + P_OF_DRAFT), tl.load(stats + Q_OF_DRAFT)
    passed = tl.where(tl.load(stats + UNIFORM) * q < p, 1.0, 0.0)
    factor = tl.where(has(flags, BLOCK), tl.minimum(p / q, 1e30), passed)
    return tl.minimum(survival * tl.where(q > 0, factor, 0.0), 1.0)


@triton.jit
def residual_weight(row_stats: tl.tensor, step: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Returns the w in max(w p - q, 0) at `step`, or 0 if that residual is not needed."""
    survival = 1.0
    for earlier in range(step):
        survival = _survive(survival, row_stats + earlier * STATS_PER_ROW, flags)
    stats = row_stats + step * STATS_PER_ROW
    may_stop = has(flags, BLOCK) | (_survive(survival, stats, flags) == 0)
    return tl.where(may_stop & (tl.load(stats + Q_SUMMARY + SUM_EXP) > 0), survival, 0.0)


@triton.jit
def count_accepted(row_stats: tl.tensor, num_drafts: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Returns how many drafts the request keeps.

    One loop serves both rules, because with a survival of 0 or 1 the block rule is the standard
    one.
    """
    accepted = 0
    survival = 1.0
    for step in range(num_drafts):
        stats = row_stats + step * STATS_PER_ROW
        survival = _survive(survival, stats, flags)
        surplus = tl.load(stats + STATS_PER_ROW + SURPLUS)
        one_hot = survival * (1 - tl.load(stats + STATS_PER_ROW + P_OF_DRAFT))
        surplus = tl.where(has(flags, BLOCK), tl.where(surplus < 0, one_hot, surplus), survival)
        passed = tl.load(stats + UNIFORM) * (surplus + (1 - survival)) < surplus
        accepted = tl.where(passed, step + 1, accepted)
    return accepted
