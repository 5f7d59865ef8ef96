"""Applies penalties and a grammar's mask to whole rows."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ascend_spec.ops.interface import EditColumn, Edits, Histories
from ascend_spec.ops.torch_backend.forms import store
from ascend_spec.ops.torch_backend.tiles import chunks, one_hot


def edited_logits(logits: Tensor, drafts: Tensor, edits: Edits) -> Tensor:
    """Returns a new fp32 [rows, V] tensor with the edits. Penalties count `drafts` [B, K]."""
    edited = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if edits.copies is not None:
        edited.index_copy_(0, edits.copied_rows, edits.copies)
    if edits.histories is not None:
        num_reqs, rows_per_req = edits.penalised_rows.shape
        for chunk in chunks(num_reqs, 4 * rows_per_req * logits.shape[1]):
            requests, rows = edits.penalised[chunk], edits.penalised_rows[chunk]
            # A request that repeats its last row must edit it alike each time.
            before = drafts[requests].clamp_(-1, logits.shape[1]).int()
            before.masked_fill_(rows[:, 1:] == rows[:, :-1], -1)
            table = edits.table[requests]
            store(edited, rows, _penalised(edited[rows], before, table, edits.histories))
    return edited


def _penalised(logits: Tensor, drafts: Tensor, table: Tensor, histories: Histories) -> Tensor:
    """Returns [R, K + 1, V] logits after the repetition, frequency and presence penalties."""
    slots, vocab = table[:, EditColumn.SLOT].int(), logits.shape[2]
    repetition, frequency, presence = table[:, EditColumn.REPETITION :, None, None].unbind(1)
    previous = pad(drafts, (1, 0), value=-1)[:, :, None]
    counts = one_hot(previous, torch.empty_like(logits)).cumsum(1)
    counts.add_(histories.counts[slots, None])

    seen = (counts > 0) | _unpack(histories.prompts[slots], vocab)[:, None]
    repetition = torch.where(seen, repetition, 1.0)
    logits = torch.where(logits > 0, logits / repetition, logits * repetition)
    return logits.sub_(frequency * counts).sub_(counts.clamp_(max=1).mul_(presence))


def mask_in_place(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    # An NPU would copy strided logits three times for each chunk.
    dense, vocab = logits.contiguous(), logits.shape[1]
    for chunk in chunks(len(rows), 2 * vocab):
        values = dense[rows[chunk]]
        kept = _unpack(allowed[chunk], vocab).logical_or_(values.isnan())
        dense.index_copy_(0, rows[chunk], values.masked_fill_(kept.logical_not_(), -torch.inf))
    if dense is not logits:
        logits.copy_(dense)


def _unpack(words: Tensor, vocab: int) -> Tensor:
    """Unpacks [N, words] int32 into [N, vocab] bool, lowest bit first."""
    if (missing := -(-vocab // 32) - words.shape[1]) > 0:
        words = pad(words, (0, missing))
    return (words[:, :, None] & _single_bits(words.device)).bool().flatten(1)[:, :vocab]


@cache
def _single_bits(device: torch.device) -> Tensor:
    return torch.tensor([1 << bit for bit in range(31)] + [-(1 << 31)], device=device).int()
