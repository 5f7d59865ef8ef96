"""Applies a grammar's bits to the logits in place."""

import triton.language as tl

from ascend_spec.ops.triton_backend.common import INF, is_nan, kernel, row_at
from ascend_spec.ops.triton_backend.edits import load_bits

SPAN = tl.constexpr(2048)  # Half of the scan's, as it also unpacks the bits.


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
        is_allowed = load_bits(row_at(allowed, index, words), first, words, SPAN) > 0
        masked = tl.full((SPAN,), -INF, tl.float32).to(x.dtype)
        tl.store(at, tl.where(is_allowed | is_nan(x.to(tl.float32)), x, masked), mask=ids < vocab)
