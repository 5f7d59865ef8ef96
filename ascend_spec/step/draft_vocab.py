"""Converts between a drafter's reduced vocabulary and the target's.

`offsets` is a head's `draft_id_to_target_id`, or None if it has the target's vocabulary.
"""

import torch
from torch import Tensor

from ascend_spec.ops.torch_backend.tiles import one_hot


def widened(logits: Tensor, offsets: Tensor | None, target_vocab: int) -> Tensor:
    """Returns [B, draft vocabulary] logits by target id, with -inf for the other tokens."""
    if offsets is None:
        return logits
    wide = logits.new_full((len(logits), target_vocab), -torch.inf)
    return wide.index_copy_(1, _target_ids(offsets), logits)


def largest_at(token_ids: Tensor, offsets: Tensor | None, like: Tensor) -> Tensor:
    """Returns a tensor like a drafter's logits, whose argmax stands for these target ids."""
    if offsets is None:
        return one_hot(token_ids[:, None], like.new_empty(like.shape))
    return (_target_ids(offsets).int() == token_ids.int()[:, None]).to(like.dtype)


def _target_ids(offsets: Tensor) -> Tensor:
    return torch.arange(len(offsets), device=offsets.device) + offsets
