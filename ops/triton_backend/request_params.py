"""Loads and checks a request's rows and sampling parameters."""

import triton
import triton.language as tl

from ascend_spec.ops.triton_backend.common import (
    ALL_GREEDY,
    COUPLED,
    GREEDY_BELOW,
    HAS_MIN_P,
    HAS_TOP_K,
    HAS_TOP_P,
    INF,
    RAGGED,
    SOME_COUPLED,
    has,
)


@triton.jit
def rows_of(
    request: tl.tensor,
    bounds: tl.tensor,
    rows_per_req: tl.tensor,
    num_rows: tl.tensor,
    flags: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the request's first row and its number of rows, which is 0 if the bounds are bad."""
    start, count = request * rows_per_req, rows_per_req
    if has(flags, RAGGED):
        low, high = tl.load(bounds + request), tl.load(bounds + request + 1)
        sound = ((low >= 0) & (high <= num_rows)) & ((high > low) & (high - low <= rows_per_req))
        start, count = low.to(tl.int32), tl.where(sound, high - low, 0).to(tl.int32)
    return start, count


@triton.jit
def filters_of(
    request: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, flags: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top_k = tl.where(has(flags, HAS_TOP_K), tl.load(top_ks + request), 0)
    top_p = tl.where(has(flags, HAS_TOP_P), tl.load(top_ps + request), 1.0)
    min_p = tl.where(has(flags, HAS_MIN_P), tl.load(min_ps + request), 0.0)
    return top_k, top_p, min_p


@triton.jit
def is_coupled(request: tl.tensor, coupled: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return has(flags, COUPLED) | (has(flags, SOME_COUPLED) & (tl.load(coupled + request) != 0))


@triton.jit
def parameters_valid(
    request: tl.tensor,
    temperature: tl.tensor,
    positions: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    max_top_k: tl.tensor,  # 0 if there is no such hint
    flags: tl.tensor,
) -> tl.tensor:
    """Returns whether the values are in range and agree with the hints. NaN is never in range."""
    position = tl.load(positions + request)
    top_k, top_p, min_p = filters_of(request, top_ks, top_ps, min_ps, flags)
    valid = ((temperature >= 0) & (temperature < INF)) & ((position >= 0) & (top_k >= 0))
    valid = valid & ((top_p > 0) & (top_p <= 1)) & ((min_p >= 0) & (min_p <= 1))
    within_hint = (max_top_k == 0) | ((top_k > 0) & (top_k <= max_top_k))
    return valid & ((temperature < GREEDY_BELOW) | (within_hint & ((flags & ALL_GREEDY) == 0)))
