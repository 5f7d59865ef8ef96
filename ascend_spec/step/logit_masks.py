"""Masks rows whose history ends in draft tokens, and makes the logits that vLLM calls processed.

The drafts stay on the device, so the masks are exact under asynchronous scheduling, where the host
does not know them yet. They change flattened fp32 `logits` in place, at the tokens that they name.
"""

import torch
from torch import Tensor

from ascend_spec.ops.interface import GREEDY_BELOW
from ascend_spec.ops.torch_backend.forms import store


def ban(logits: Tensor, at: Tensor, active: Tensor) -> None:
    """Sets `logits[at]` to -inf where `active`. Indices may repeat."""
    # A sum, unlike a store, gives one result whatever the order of repeated indices.
    # +inf would turn into NaN, so it first becomes the largest finite value.
    store(logits, at, logits[at].clamp(max=torch.finfo(logits.dtype).max))
    logits.index_add_(0, at.flatten(), torch.where(active, -torch.inf, 0.0).flatten())


def completes_prefix(
    recent: Tensor,  # The requests' last tokens, end to end.
    recent_ends: Tensor,  # [N]: where those of each word's owner end
    drafts: Tensor,  # [B, K]
    owners: Tensor,  # [N]
    steps: Tensor,  # [B, K + 1]: how many drafts precede each row
    prefixes: Tensor,  # [3, T]: a word, one of its tokens, and how far before its last that stands
) -> Tensor:
    """Returns whether each row's history ends with all but a word's last token, as [N, K + 1]."""
    words, token_ids, distances = prefixes
    owner = owners[words]
    place = steps[owner] - distances[:, None]  # Among the drafts; if negative, before them.
    first_draft = len(recent) + owner * drafts.shape[1]
    place += torch.where(place < 0, recent_ends[words, None], first_draft[:, None])
    differs = torch.cat([recent, drafts.flatten().long()])[place] != token_ids[:, None]
    misses = torch.zeros(len(owners), steps.shape[1], device=steps.device)
    return misses.index_add_(0, words, differs.float()) == 0


def temper_and_filter(logits: Tensor, temperature: Tensor, thresholds: Tensor) -> Tensor:
    """Returns [B, N, V] logits after temperature and filters, in a new fp32 tensor."""
    greedy = temperature[:, None, None] < GREEDY_BELOW
    tempered = logits / temperature[:, None, None].masked_fill(greedy, 1.0)
    return tempered.masked_fill_((logits < thresholds[..., None]) & ~greedy, -torch.inf)
