"""Looks up drafts in each request's context, as `reference.look_up` defines it.

One kernel appends the step's tokens, one finds each span's best match, and one copies from the best
of those. A match's age is how far before the end its copy would start. Its score is its length
times the ring's size, plus that size less its age, so the longest wins, and then the newest.
"""

import triton
import triton.language as tl

from ascend_spec.ops import interface
from ascend_spec.ops.triton_backend.common import INF, kernel, load_padded, row_at

SPAN = tl.constexpr(interface.RING_UNIT)
MAX_MATCH, LONG_MATCH = tl.constexpr(interface.MAX_MATCH), tl.constexpr(interface.LONG_MATCH)
_MOST_SPANS = tl.constexpr(interface.MAX_RING_SIZE // interface.RING_UNIT)
# A request has a search that ends after the drafter's drafts, and one that ends before them.
AFTER_DRAFTS, BEFORE_DRAFTS = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _ring_of(tokens: tl.tensor, slot: tl.tensor, ring_size: tl.tensor) -> tl.tensor:
    return row_at(tokens, slot, MAX_MATCH + ring_size) + MAX_MATCH


@triton.jit
def _write(ring: tl.tensor, position: tl.tensor, token: tl.tensor, ring_size: tl.tensor) -> None:
    at = position % ring_size
    tl.store(ring + at, token.to(tl.float32))
    if at >= ring_size - MAX_MATCH:
        tl.store(ring + at - ring_size, token.to(tl.float32))


@kernel
def extend_kernel(
    tokens: tl.tensor,  # out
    lengths: tl.tensor,  # in and out
    ring_size: tl.tensor,
    slots: tl.tensor,
    num_reqs: tl.tensor,
    token_ids: tl.tensor,
    rows_per_req: tl.tensor,
    drafts: tl.tensor,
    request_stride: tl.tensor,
    draft_stride: tl.tensor,
    num_own: tl.tensor,
) -> None:
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        slot = tl.load(slots + request)
        ring, length = _ring_of(tokens, slot, ring_size), tl.load(lengths + slot)
        for step in range(rows_per_req):
            token = tl.load(token_ids + request * rows_per_req + step).to(tl.int32)
            if token >= 0:
                _write(ring, length, token, ring_size)
                length += 1
        for step in range(num_own):
            draft = tl.load(drafts + request * request_stride + step * draft_stride)
            _write(ring, length + step, draft.to(tl.int32), ring_size)
        tl.store(lengths + slot, tl.where(length >= 2 * ring_size, length - ring_size, length))


@kernel
def match_kernel(
    tokens: tl.tensor,
    lengths: tl.tensor,
    ring_size: tl.tensor,
    window: tl.tensor,
    slots: tl.tensor,
    num_reqs: tl.tensor,
    num_own: tl.tensor,
    first_search: tl.tensor,
    num_searches: tl.tensor,
    scores: tl.tensor,  # out: [B, 2, spans]
) -> None:
    spans, lanes = ring_size // SPAN, tl.arange(0, SPAN).to(tl.float32)
    # Requests vary fastest, since a short context has work in its first spans alone.
    for item in range(tl.program_id(0), spans * num_searches * num_reqs, tl.num_programs(0)):
        request, span = item % num_reqs, item // num_reqs // num_searches
        search = first_search + item // num_reqs % num_searches
        slot, first = tl.load(slots + request), span * SPAN
        ring = _ring_of(tokens, slot, ring_size)
        end = tl.load(lengths + slot) + tl.where(search == AFTER_DRAFTS, num_own, 0)
        score = ring_size - 1.0  # With no match, the last token repeats.
        if first < end:
            ages = (end % ring_size - first).to(tl.float32) - lanes
            ages = tl.where(ages > 0, ages, ages + ring_size.to(tl.float32))
            ages = tl.where(ages > window.to(tl.float32), INF, ages)
            length, newest = 0, 0.0
            # Each turn drops the places that differ one token further back. Most spans need few.
            while (length < MAX_MATCH) & (newest < INF):
                length += 1
                wanted = tl.load(ring + (end + ring_size - length) % ring_size)
                earlier = tl.load(ring + first - length + tl.arange(0, SPAN))
                ages = tl.where(earlier == tl.where(wanted < 0, -2.0, wanted), ages, INF)
                newest = tl.min(ages, 0)
                score = tl.where(newest < INF, (length + 1) * ring_size - newest, score)
        tl.store(scores + (request * 2 + search) * spans + span, score)


@triton.jit
def _best_score(
    scores: tl.tensor, request: tl.tensor, search: tl.constexpr, ring_size: tl.tensor
) -> tl.tensor:
    spans = ring_size // SPAN
    by_span = load_padded(scores + (request * 2 + search) * spans, 0, spans, 0, _MOST_SPANS)
    return tl.max(by_span, 0).to(tl.int32)


@kernel
def copy_kernel(
    tokens: tl.tensor,
    lengths: tl.tensor,
    ring_size: tl.tensor,
    slots: tl.tensor,
    num_reqs: tl.tensor,
    drafts: tl.tensor,
    request_stride: tl.tensor,
    draft_stride: tl.tensor,
    num_own: tl.tensor,
    num_lookups: tl.tensor,
    first_search: tl.tensor,
    num_searches: tl.tensor,
    scores: tl.tensor,
    may_replace: tl.tensor,
    found: tl.tensor,  # out
    replaced: tl.tensor,  # out
) -> None:
    num_drafts = num_own + num_lookups
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        slot = tl.load(slots + request)
        ring, length = _ring_of(tokens, slot, ring_size), tl.load(lengths + slot)
        num_kept, age = num_own, 1
        if num_lookups > 0:
            age = ring_size - _best_score(scores, request, AFTER_DRAFTS, ring_size) % ring_size
        if first_search + num_searches > BEFORE_DRAFTS:
            score = _best_score(scores, request, BEFORE_DRAFTS, ring_size)
            if (score >= LONG_MATCH * ring_size) & (tl.load(may_replace + request) != 0):
                num_kept, age = 0, ring_size - score % ring_size
        for step in range(num_drafts):
            # A kept draft does not come from the ring, which requests without a slot share.
            if step < num_kept:
                token = tl.load(drafts + request * request_stride + step * draft_stride)
            else:
                position = length + num_kept + ring_size - age + (step - num_kept) % age
                copied = tl.load(ring + position % ring_size).to(tl.int32)
                token = tl.maximum(copied, 0).to(tl.int64)
            tl.store(found + request * num_drafts + step, token)
        tl.store(replaced + request, (num_kept < num_own).to(tl.int32))
