"""Defines the constants and small device functions that the kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ascend_spec.ops import interface, noise

TILE = tl.constexpr(noise.TILE)
SPAN = tl.constexpr(2048)  # The logits that a core takes at once, where cores share a row.
SPAN_TILES = tl.constexpr(SPAN.value // noise.TILE)
SCAN_WIDTH = tl.constexpr(2 * SPAN.value)  # The scan has room for more, if a row has no edits.
INF = tl.constexpr(float("inf"))
FLOAT32_MAX = tl.constexpr(interface.FLOAT32_MAX)
GREEDY_BELOW = tl.constexpr(interface.GREEDY_BELOW)
UNDRAWN = tl.constexpr(-2)  # Holds a token's place from `finish_kernel` to `recover_kernel`.

# Bits of `flags`. They are not compile-time constants, so that a new batch never needs a compile.
RAGGED = tl.constexpr(1)
ALL_GREEDY = tl.constexpr(2)
HAS_TOP_K = tl.constexpr(4)
HAS_TOP_P = tl.constexpr(8)
HAS_MIN_P = tl.constexpr(16)
FILTERED = tl.constexpr(4 | 8 | 16)
SEARCHED = tl.constexpr(32)
BLOCK = tl.constexpr(64)
COUPLED = tl.constexpr(128)
SOME_COUPLED = tl.constexpr(256)
EDITED = tl.constexpr(512)
SOME_MAY_SKIP = tl.constexpr(1024)
ALL_MAY_SKIP = tl.constexpr(2048)
SHARED_STEP = tl.constexpr(4096)
HAS_ARGMAX = tl.constexpr(8192)


def kernel(function: Callable[..., None]) -> Any:
    """Makes a kernel that compiles once for each set of types, whatever the values or alignments.

    Parameters in capitals are compile-time constants.
    """
    names = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def has(flags: tl.tensor, flag: tl.constexpr) -> tl.tensor:
    return (flags & flag) != 0


@triton.jit
def is_nan(x: tl.tensor) -> tl.tensor:
    """Tests for NaN by its bits, since devices differ in how they compare and reduce NaN."""
    return (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) > 0x7F800000


@triton.jit
def at_most(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Returns min(x, limit), or NaN if either is. To drop NaN, an NPU takes five times as long."""
    return tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max_or_nan(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Returns the largest value along `axis`, or NaN if there is one."""
    # Not every device's maximum shows NaN. A sum does, and this one is never the smaller.
    return at_most(tl.max(values, axis), tl.sum(tl.abs(values), axis))


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return at_most(larger(x, -FLOAT32_MAX), FLOAT32_MAX)


@triton.jit
def weights(x: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Returns exp((x - max_logit) / T). -inf gives 0, and every +inf gives 1."""
    return tl.exp(at_most(x - finite(max_logit), 0.0) / temperature)


@triton.jit
def kept_weights(
    x: tl.tensor, max_logit: tl.tensor, threshold: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    return tl.where(x >= threshold, weights(x, max_logit, temperature), 0.0)


@triton.jit
def load_padded(
    start: tl.tensor, first: tl.tensor, length: tl.tensor, fill: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    offsets = first + tl.arange(0, WIDTH)
    return tl.load(start + offsets, mask=offsets < length, other=fill).to(tl.float32)


@triton.jit
def row_at(table: tl.tensor, row: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Returns a pointer to `row`. The offset is int64, as rows times a vocabulary can pass 2^31."""
    return table + row.to(tl.int64) * stride


@triton.jit
def is_lane(lane: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns a vector that is true at `lane` alone, or nowhere if that is out of range."""
    # In fp32, as the compiler for A5 turns a choice by equal integers into an unchecked write.
    return tl.arange(0, WIDTH).to(tl.float32) == lane


@triton.jit
def first_equal(values: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    # Reductions in fp32 are vector code on every device, and `tl.argmax` does not compile for A5.
    indices = tl.arange(0, WIDTH).to(tl.float32)
    return tl.min(tl.where(values == wanted, indices, WIDTH - 1.0), 0).to(tl.int32)
