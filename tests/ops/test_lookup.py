"""Each back end looks up what the reference does, from a request's own tokens alone."""

import numpy as np
import pytest
import torch

from ascend_spec.emulator.strictness import as_on_the_device
from ascend_spec.ops import reference
from ascend_spec.ops.interface import MAX_MATCH, RING_UNIT
from ascend_spec.ops.noise import MAX_VOCAB
from ascend_spec.ops.torch_backend import TorchBackend, tiles
from ascend_spec.step.lookup import NO_TOKEN, empty_contexts, ring_size_for, write_contexts

CPU = torch.device("cpu")


def found_by(backend, context, drafts, count, may_replace=False):
    """The last token of `context` is the step's."""
    contexts = empty_contexts(2, RING_UNIT, CPU)
    write_contexts(contexts, {1: context[:-1]})
    step = torch.tensor([[context[-1], -1]]), torch.tensor([drafts], dtype=torch.int64)
    flags = torch.ones(1, dtype=torch.int32) if may_replace else None
    found, _ = backend.look_up(contexts, torch.tensor([1]), *step, count, flags)
    assert found[0].tolist() == reference.look_up(
        context, drafts, count, contexts.window, may_replace
    )
    return found[0].tolist()


LONG = list(range(100, 100 + MAX_MATCH))
CASES = {
    "the drafts are part of the match": ([1, 2, 3, 4, 5, 9, 1], [2], [2, 3, 4, 5]),
    "the longest wins": ([1, 2, 7, 7, 7, 3, 2, 8, 8, 8, 1], [2], [2, 7, 7, 7]),
    "the newest among equals": ([2, 7, 7, 7, 2, 8, 8, 8, 1], [2], [2, 8, 8, 8]),
    "long matches are equal": ([5, *LONG, 7, 7, 6, *LONG, 8, 8, 5, *LONG], [], [8, 8, 5]),
    "a copy past the end repeats": ([9, 1, 2, 1], [2], [2, 1, 2, 1]),
    "no match": ([1, 2], [3], [3, 3, 3, 3]),
    "one token": ([4], [], [4, 4, 4]),
    "an image is not drafted": ([1, NO_TOKEN, NO_TOKEN, 6, 1], [], [0, 0, 6]),
    "nor matched": ([NO_TOKEN, 1, 7, 7, 7, 1, 8, 8, 8, NO_TOKEN, 1], [], [8, 8, 8]),
    "the largest tokens": ([MAX_VOCAB - 1, 7, MAX_VOCAB - 2, MAX_VOCAB - 1], [7], None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rule(backend, case):
    context, drafts, expected = CASES[case]
    expected = expected or [7, MAX_VOCAB - 2, MAX_VOCAB - 1, 7]
    assert found_by(backend, context, drafts, 3) == expected


def test_only_a_long_match_replaces_the_drafts(backend):
    assert found_by(backend, [1, 2, 3, 4, 5, 6, 1, 2, 3, 4], [9, 9], 1, True) == [5, 6, 1]
    assert found_by(backend, [1, 2, 3, 4, 5, 6, 0, 2, 3, 4], [9, 9], 0, True) == [9, 9]


@pytest.mark.parametrize(("age", "expected"), [(0, [8]), (1, [7])])
def test_the_window_ends_where_it_says(backend, age, expected):
    window = empty_contexts(1, RING_UNIT, CPU).window
    assert found_by(backend, [7, 8, *[0] * (window - 2 + age), 7], [], 1) == expected


def test_a_slot_keeps_nothing_of_its_last_request(backend):
    contexts = empty_contexts(1, RING_UNIT, CPU)
    write_contexts(contexts, {0: [1, 2, 3, 4] * 600})
    write_contexts(contexts, {0: [9]})
    step = torch.tensor([0]), torch.tensor([[1]]), torch.tensor([[2]])
    assert backend.look_up(contexts, *step, 2)[0].tolist() == [[2, 2, 2]]


def test_requests_that_share_a_slot_keep_their_own_drafts(backend):
    contexts, drafts = empty_contexts(2, RING_UNIT, CPU), torch.arange(9).view(3, 3) + 10
    write_contexts(contexts, {0: [1, 2, 3, 4, 5, 6, 7, 1, 2, 3]})
    step = torch.tensor([0, 1, 1]), torch.full((3, 1), 4), drafts, 0, torch.tensor([1, 0, 0]).int()
    found, replaced = backend.look_up(contexts, *step)
    assert (found.tolist(), replaced.tolist()) == ([[5, 6, 7], *drafts[1:].tolist()], [1, 0, 0])


def follow(backend, steps, most_tokens, around=lambda work: work()):
    """Runs drawn steps of three requests, whose contexts wrap their rings more than once."""
    draw, contexts = np.random.default_rng(0), empty_contexts(4, RING_UNIT, CPU)
    texts = {
        3: [1],
        0: draw.integers(-1, 3, 1400).tolist(),
        2: draw.integers(6, size=5000).tolist(),
    }
    write_contexts(contexts, texts)
    for _ in range(steps):
        order = draw.permutation([*texts])[: draw.integers(2, 4)].tolist()
        num_own, count = draw.integers(1, 4).item(), draw.integers(5).item()
        token_ids, drafts = np.full((len(order), most_tokens), -1), draw.integers(3, size=(3, 3))
        for row, slot in zip(token_ids, order, strict=True):
            start, length = draw.integers(len(texts[slot])), draw.integers(1, most_tokens + 1)
            new = np.clip([*texts[slot][start : start + length - 1], draw.integers(3)], 0, None)
            row[: len(new)] = new
            texts[slot] += new.tolist()
        flags = draw.integers(2, size=len(order)) if draw.random() < 0.5 else None
        own = torch.tensor(drafts).T[: len(order), :num_own]  # Strided, as the host's are.
        given = torch.tensor(order), torch.tensor(token_ids), own, count
        given += (None if flags is None else torch.tensor(flags).int(),)
        found, replaced = around(lambda given=given: backend.look_up(contexts, *given))
        for row, slot in enumerate(order):
            text, may_replace = texts[slot], flags is not None and flags[row]
            rule = text, own[row].tolist(), count, contexts.window, may_replace
            assert found[row].tolist() == reference.look_up(*rule)
            if flags is not None:
                is_long = reference.longest_match(text, contexts.window)[0] >= reference.LONG_MATCH
                assert replaced[row] == bool(may_replace and is_long)
    return texts


def test_steps_of_growing_contexts(backend):
    texts = follow(backend, steps=45, most_tokens=256)
    assert len(texts[0]) > 2 * RING_UNIT


def test_a_batch_in_chunks(monkeypatch):
    monkeypatch.setattr(tiles, "CHUNK_ELEMENTS", 1)
    follow(TorchBackend(), steps=6, most_tokens=8)


@pytest.mark.parametrize("chip", ["910B", "310P"])
def test_the_torch_back_end_keeps_to_the_vector_cores(chip):
    def strictly(work):
        with torch.inference_mode(), as_on_the_device(chip):
            return work()

    follow(TorchBackend(), steps=8, most_tokens=8, around=strictly)


@pytest.mark.parametrize(("max_model_len", "window"), [(256, 1536), (8192, 9728), (10**6, 32_256)])
def test_the_window_holds_a_whole_context_up_to_its_bound(max_model_len, window):
    assert empty_contexts(1, ring_size_for(max_model_len), CPU).window == window
