"""Penalties and masks for rows whose history ends in draft tokens.

The drafts stay on the device, so these are exact under asynchronous scheduling, where the host
does not know them yet. Edits are made in place on fp32 `logits` [rows, V], and touch only the
tokens that they name. Histories are padded with -1.
"""

import torch
from torch import Tensor

from ascend_spec.ops.interface import GREEDY_BELOW


def apply_penalties(
    logits: Tensor,
    rows: Tensor,  # [R]: the rows to edit
    prompt: Tensor,  # [R, P]
    output: Tensor,  # [R, N]: generated tokens and earlier drafts
    repetition: Tensor,  # [R, 1]
    frequency: Tensor,  # [R, 1]
    presence: Tensor,  # [R, 1]
) -> None:
    vocab = logits.shape[1]
    seen = torch.cat([prompt, output], dim=1)
    is_token = (seen >= 0) & (seen < vocab)
    # Padding repeats the row's largest id, so that duplicate writes all carry one value.
    stand_in = seen.masked_fill(~is_token, -1).amax(1, keepdim=True)
    token_ids = torch.where(is_token, seen, stand_in.clamp(min=0))

    generated = slice(prompt.shape[1], None)
    counts = logits.new_zeros(len(rows), vocab)
    counts.scatter_add_(1, token_ids[:, generated], is_token[:, generated].float())
    count = counts.gather(1, token_ids)

    # An NPU leaves a store through indices of unequal shape to its slow AI CPU.
    at = (rows[:, None].expand_as(token_ids), token_ids)
    before = logits[at]
    after = torch.where(before > 0, before / repetition, before * repetition)
    after = after - frequency * count - presence * (count > 0)
    logits[at] = torch.where(stand_in >= 0, after, before)


def ban(logits: Tensor, rows: Tensor, token_ids: Tensor, active: Tensor) -> None:
    """Mask `logits[rows[i], token_ids[i]]` where `active[i]`. Pairs may repeat."""
    # A sum, unlike a store, gives one result whatever the order of repeated pairs.
    # +inf would turn into NaN, so it first becomes the largest finite value.
    logits[rows, token_ids] = logits[rows, token_ids].clamp(max=torch.finfo(logits.dtype).max)
    logits.index_put_((rows, token_ids), torch.where(active, -torch.inf, 0.0), accumulate=True)


def completes_prefix(recent: Tensor, drafts: Tensor, steps: Tensor, prefixes: Tensor) -> Tensor:
    """[N]: whether the history up to draft `steps[i]` ends with `prefixes[i]`.

    `recent` [N, L] holds the last generated tokens and `prefixes` [N, L] a bad word less its last
    token, both padded on the left. `drafts` is [N, K].
    """
    window = steps[:, None] + torch.arange(prefixes.shape[1], device=steps.device)
    history = torch.cat([recent, drafts], dim=1).gather(1, window)
    return ((history == prefixes) | (prefixes < 0)).all(1)


def temper_and_filter(logits: Tensor, temperature: Tensor, cuts: Tensor) -> Tensor:
    """[B, N, V] logits as vLLM reports them when processed, in a new fp32 tensor."""
    greedy = temperature[:, None, None] < GREEDY_BELOW
    tempered = logits / temperature[:, None, None].masked_fill(greedy, 1.0)
    return tempered.masked_fill_((logits < cuts[..., None]) & ~greedy, -torch.inf)
