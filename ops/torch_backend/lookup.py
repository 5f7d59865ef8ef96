"""Looks up drafts in each request's context, as `reference.look_up` defines it."""

import torch
from torch import Tensor

from ascend_spec.ops.interface import LONG_MATCH, MAX_MATCH, Contexts
from ascend_spec.ops.torch_backend.forms import quotient, store
from ascend_spec.ops.torch_backend.tiles import by_chunk, indices

_TEMPORARIES = 4  # Of a ring's size, for each request.


def extend(contexts: Contexts, slots: Tensor, token_ids: Tensor, drafts: Tensor) -> Tensor:
    """Appends the tokens, and puts the drafts behind them. Returns the [B, 1] new lengths."""
    tokens, size = token_ids.int().float(), contexts.ring_size
    lengths = contexts.lengths[slots][:, None]
    _write(contexts, slots, lengths, tokens)  # Their padding lands past the end.
    lengths = lengths + (tokens + 1).clamp_(max=1).sum(1, keepdim=True).int()
    lengths = torch.where(lengths >= 2 * size, lengths - size, lengths)
    store(contexts.lengths, slots, lengths[:, 0])
    if drafts.shape[1]:
        _write(contexts, slots, lengths, drafts.int().float())
    return lengths


def followed_by_lookups(
    contexts: Contexts,
    slots: Tensor,
    lengths: Tensor,
    drafts: Tensor,
    num_lookups: int,
    may_replace: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns all drafts, and which requests' own were replaced."""
    size, num_own = contexts.ring_size, drafts.shape[1]

    def look_up(chunk: slice) -> list[Tensor]:
        rows, ends, found = contexts.tokens[slots[chunk]], lengths[chunk], drafts[chunk].int()
        if num_lookups:
            score = _best_score(contexts, rows, ends + num_own)
            found = torch.cat([found, _copied(rows, ends + num_own, score, num_lookups)], 1)
        if may_replace is None:
            return [found.long(), torch.zeros_like(ends[:, 0])]
        score = _best_score(contexts, rows, ends)
        replaced = quotient(score, size * LONG_MATCH).clamp_(max=1) * may_replace[chunk, None]
        found = torch.where(replaced > 0, _copied(rows, ends, score, found.shape[1]), found)
        return [found.long(), replaced[:, 0]]

    found, replaced = by_chunk(look_up, len(slots), _TEMPORARIES * size)
    return found, replaced


def _write(contexts: Contexts, slots: Tensor, starts: Tensor, tokens: Tensor) -> None:
    size = contexts.ring_size
    columns = (starts + _steps(tokens.shape[1], starts)) % size + MAX_MATCH
    repeats = torch.where(columns >= size, columns - size, columns)
    at = torch.stack([columns, repeats]).long() + slots[:, None] * (MAX_MATCH + size)
    store(contexts.tokens.view(-1), at, tokens)


def _best_score(contexts: Contexts, rows: Tensor, ends: Tensor) -> Tensor:
    """Returns [B, 1]: the best match's length times the ring's size, plus that size less its age.

    The age is how far before the end a copy would start.
    """
    size = contexts.ring_size
    last = ends + (size - 1)
    suffix = rows.gather(1, ((last - _steps(MAX_MATCH, ends)) % size + MAX_MATCH).long())
    suffix.masked_fill_(suffix < 0, -2)  # So that it equals nothing.
    scores = rows.new_full((len(rows), size), MAX_MATCH * size)
    for back in reversed(range(MAX_MATCH)):
        first = MAX_MATCH - 1 - back
        scores.masked_fill_(rows[:, first : first + size] != suffix[:, back, None], back * size)
    ages = ((last - _steps(size, ends)) % size).float() + 1
    scores.sub_(ages).masked_fill_(ages > contexts.window, -size)
    return scores.amax(1, keepdim=True).int() + size


def _copied(rows: Tensor, ends: Tensor, score: Tensor, count: int) -> Tensor:
    size = rows.shape[1] - MAX_MATCH
    age = size - score % size
    columns = (ends + size - age + _steps(count, ends) % age) % size + MAX_MATCH
    return rows.gather(1, columns.long()).clamp_(min=0).int()


def _steps(count: int, like: Tensor) -> Tensor:
    return indices(count, like.device, torch.int32)
