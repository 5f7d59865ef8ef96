"""Applies the acceptance rules of `torch_backend/rules.py` to the scores of one request's rows."""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import BLOCK, SPAN, at_most, has, load_padded
from ascend_spec.ops.triton_backend.noise import ACCEPT_STREAM, make_key, uniforms
from ascend_spec.ops.triton_backend.row_stats import (
    IS_SAMPLED,
    P_OF_DRAFT,
    Q_OF_DRAFT,
    SPANS,
    partial_sums,
)


@triton.jit
def _survive(survival: tl.tensor, stats: tl.tensor) -> tl.tensor:
    p, q = tl.load(stats + P_OF_DRAFT), tl.load(stats + Q_OF_DRAFT)
    return at_most(survival * tl.where(q > 0, at_most(p / q, 1e30), 0.0), 1.0)


@triton.jit
def block_survival(first_stats: tl.tensor, stats_stride: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Returns the block rule's w in max(w p - q, 0), for the row after `step` drafts."""
    survival = 1.0
    for earlier in range(step):
        survival = _survive(survival, first_stats + earlier * stats_stride)
    return survival


@triton.jit
def count_accepted(
    first_stats: tl.tensor,
    stats_stride: tl.tensor,
    vocab: tl.tensor,
    num_drafts: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    flags: tl.tensor,
) -> tl.tensor:
    """Returns how many drafts the request keeps."""
    key0, key1 = make_key(seed, position)
    accepted, survival = 0, 1.0
    for step in range(num_drafts):
        stats = first_stats + step * stats_stride
        uniform = uniforms(key0, key1, step + ACCEPT_STREAM)
        if has(flags, BLOCK):
            survival, following = _survive(survival, stats), stats + stats_stride
            surplus = survival * (1 - tl.load(following + P_OF_DRAFT))
            if tl.load(following + IS_SAMPLED) > 0:
                by_span = partial_sums(following, vocab)
                surplus = tl.sum(load_padded(by_span, 0, tl.cdiv(vocab, SPAN), 0.0, SPANS), 0)
            passed = uniform * (surplus + (1 - survival)) < surplus
        else:
            p, q = tl.load(stats + P_OF_DRAFT), tl.load(stats + Q_OF_DRAFT)
            passed = (accepted == step) & ((q > 0) & (uniform * q < p))
        accepted = tl.where(passed, step + 1, accepted)
    return accepted
