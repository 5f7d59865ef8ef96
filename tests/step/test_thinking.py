"""A thinking budget forces the same tokens, however the output falls into steps and drafts."""

import random

import pytest
import torch

from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.step.requests import RequestBatch
from ascend_spec.step.thinking import ThinkingBudget
from ascend_spec.step.verifier import Verifier
from tests.step.test_edits import CPU, greedy, step

VOCAB = 5


def by_hand(tokens, most, start, end):
    """Returns the token that must follow, or None."""
    text, opening, closing = (bytes(part) for part in (tokens, start, end))
    _, is_open, thought = text.rpartition(opening)
    if not is_open or closing in thought or len(thought) < most:
        return None
    return end[max(count for count in range(len(end)) if text.endswith(closing[:count]))]


@pytest.mark.parametrize(("start", "end"), [([0], [1]), ([0, 2], [1, 3, 4]), ([0], [1, 1])])
def test_rows_are_forced_where_the_budget_is_spent(start, end):
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)

    def tokens(most):
        pieces = [start, end, *([token] for token in range(VOCAB)), *[[2], [3], [4]] * 3]
        return [token for piece in draw.choices(pieces, k=most) for token in piece][:most]

    running = [
        greedy(
            thinking=ThinkingBudget(most, start, end),
            allowed_token_ids=[2] if most == 3 else None,  # The end is forced all the same.
            prompt_token_ids=tokens(draw.randint(1, 6)),
            output_token_ids=[],
        )
        for most in (0, 1, 3, 6)
    ]
    requests = RequestBatch(running, "standard", VOCAB, CPU)
    verifier, seen = Verifier(TorchBackend()), set()
    for _ in range(200):
        drafts = [tokens(draw.randint(0, 3)) for _ in running]
        rows = [
            (request, [*request.prompt_token_ids, *request.output_token_ids, *drafted[:count]])
            for request, drafted in zip(running, drafts, strict=True)
            for count in range(len(drafted) + 1)
        ]
        logits = torch.randn(len(rows), VOCAB, generator=generator)
        for row, (request, history) in zip(
            step(verifier, requests, drafts, logits), rows, strict=True
        ):
            forced = by_hand(history, request.thinking.max_tokens, start, end)
            free = request.allowed_token_ids or [*range(VOCAB)]
            assert row.isfinite().nonzero()[:, 0].tolist() == (free if forced is None else [forced])
            seen.add(forced)
        for request in running:
            request.output_token_ids.extend(tokens(draw.randint(1, 3)))
    assert seen == {None, *end}
