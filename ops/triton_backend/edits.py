"""Edits logits: penalties as a row is read, so with no copy, and a grammar's mask in place."""

import triton
import triton.language as tl

from ascend_spec.ops.interface import EditColumn
from ascend_spec.ops.triton_backend.common import (
    EDITED,
    INF,
    SPAN,
    has,
    is_lane,
    is_nan,
    kernel,
    load_padded,
    row_at,
)

_COPY, _SLOT, _REPETITION, _FREQUENCY, _PRESENCE = (tl.constexpr(int(at)) for at in EditColumn)
_COLUMNS = tl.constexpr(len(EditColumn))


@triton.jit
def edit_of(request: tl.tensor, edits: tl.tensor) -> tl.tensor:
    return edits + request * _COLUMNS


@triton.jit
def places_of(edit: tl.tensor, flags: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the request's first copied row and the slot of its history; -1 for what it lacks."""
    copy, slot = -1, -1
    if has(flags, EDITED):
        copy, slot = tl.load(edit + _COPY).to(tl.int32), tl.load(edit + _SLOT).to(tl.int32)
    return copy, slot


@triton.jit
def is_edited(request: tl.tensor, edits: tl.tensor, flags: tl.tensor) -> tl.tensor:
    edited = False
    if has(flags, EDITED):
        edit = edit_of(request, edits)
        edited = (tl.load(edit + _COPY) >= 0) | (tl.load(edit + _SLOT) >= 0)
    return edited


@triton.jit
def load_bits(
    words: tl.tensor, first: tl.tensor, num_words: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the bits from token `first`, a multiple of 32, as [WIDTH / 32, 32] flags."""
    offsets = first // 32 + tl.arange(0, WIDTH // 32)
    packed = tl.load(words + offsets, mask=offsets < num_words, other=0)
    return (packed[:, None] & (1 << tl.arange(0, 32))[None, :]) != 0


@triton.jit
def _one_hot(lane: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Multiplies a short row by a short column, which takes less of the buffer than `is_lane`."""
    rows = tl.where(is_lane(lane >> 5, WIDTH // 32), 1.0, 0.0)
    columns = tl.where(is_lane(lane & 31, 32), 1.0, 0.0)
    return tl.reshape(rows[:, None] * columns[None, :], (WIDTH,))


@triton.jit
def read(
    row: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    edit: tl.tensor,
    copies: tl.tensor,
    counts: tl.tensor,
    prompts: tl.tensor,
    drafts: tl.tensor,  # The request's drafts.
    step: tl.tensor,  # How many of them precede the row.
    flags: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns `WIDTH` edited logits from `first` on, in fp32, with -inf past the vocabulary."""
    copy, slot = places_of(edit, flags)
    if copy < 0:
        x = load_padded(row, first, vocab, -INF, WIDTH)
    else:
        x = load_padded(row_at(copies, copy + step, vocab), first, vocab, -INF, WIDTH)
    if slot >= 0:
        count = load_padded(row_at(counts, slot, vocab), first, vocab, 0, WIDTH)
        for earlier in range(step):
            count += _one_hot(tl.load(drafts + earlier) - first, WIDTH)
        words = tl.cdiv(vocab, 32)
        in_prompt = load_bits(row_at(prompts, slot, words), first, words, WIDTH)
        seen = in_prompt | (tl.reshape(count, (WIDTH // 32, 32)) > 0)
        repetition = tl.reshape(tl.where(seen, tl.load(edit + _REPETITION), 1.0), (WIDTH,))
        x = tl.where(x > 0, x / repetition, x * repetition)
        x -= tl.load(edit + _FREQUENCY) * count
        x -= tl.where(count > 0, tl.load(edit + _PRESENCE), 0.0)
    return x


@kernel
def mask_kernel(
    logits: tl.tensor,  # in; out
    row_stride: tl.tensor,
    vocab: tl.tensor,
    rows: tl.tensor,
    num_masks: tl.tensor,
    allowed: tl.tensor,
    words: tl.tensor,
) -> None:
    spans = tl.cdiv(vocab, SPAN)
    for item in range(tl.program_id(0), num_masks * spans, tl.num_programs(0)):
        index, first = item // spans, item % spans * SPAN
        ids = first + tl.arange(0, SPAN)
        at = row_at(logits, tl.load(rows + index), row_stride) + ids
        x = tl.load(at, mask=ids < vocab, other=0.0)
        bits = load_bits(row_at(allowed, index, words), first, words, SPAN)
        is_allowed = tl.reshape(tl.where(bits, 1.0, 0.0), (SPAN,)) > 0
        masked = tl.full((SPAN,), -INF, tl.float32).to(x.dtype)
        tl.store(at, tl.where(is_allowed | is_nan(x.to(tl.float32)), x, masked), mask=ids < vocab)
