"""With looked-up drafts the joint distribution is the target's. Two tempting variants fail."""

import numpy as np
import pytest
import torch

from ascend_spec.ops import reference
from ascend_spec.ops.interface import Contexts, DraftDistributions
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.lookup import RING_SLACK, empty_contexts, write_contexts
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.verifier import Verifier
from tests.support.reference import chain, fits
from tests.support.simulation import METHODS, logs, make_batch

CPU = torch.device("cpu")
TARGET = logs([0.2, 0.5, 0.3], [0.3, 0.2, 0.5], [0.6, 0.3, 0.1])
DRAFTER = logs([0.5, 0.3, 0.2], [0.2, 0.5, 0.3], [0.3, 0.2, 0.5])
# The last tokens of the first match a long way back. Those of the second do not.
PROMPTS = [2, 0, 1, 2, 0, 1, 1, 2, 2, 0, 1, 2, 0], [1, 2, 0, 2, 1, 1, 0, 0, 1, 2, 2, 1, 0]
TRIALS, LENGTH, PASSES, LOOKUPS = 4096, 5, 2, 2


def as_it_is(sampler, own, replaced, predicted):
    sampler.drop_drafts(TRIALS, PASSES, replaced)


def keeping_the_drafters_q(sampler, own, replaced, predicted):
    pass


def as_a_point_mass_where_it_agrees(sampler, own, replaced, predicted):
    sampler.drop_drafts(TRIALS, PASSES, (own[:, 0] == predicted).int() | replaced)


def generate(method, may_replace, settle_q=as_it_is):
    """Runs whole steps of one request for each trial, and returns each one's first tokens."""
    backend, slots = TorchBackend(), torch.arange(TRIALS)
    sampler = DraftSampler(backend, method, (TRIALS, PASSES, 3), torch.float32, CPU)
    verifier, contexts = Verifier(backend, sampler), empty_contexts(TRIALS, RING_SLACK + 64, CPU)
    write_contexts(contexts, {slot: PROMPTS[slot % 2][:-1] for slot in range(TRIALS)})
    requests = [Request(id=str(seed), seed=seed) for seed in range(TRIALS)]
    batch = RequestBatch(requests, method, 3, CPU)
    layout, flags = (
        RowLayout([PASSES + LOOKUPS + 1] * TRIALS, CPU),
        slots.new_full([TRIALS], may_replace),
    )
    token_ids, counts, replies = slots.new_zeros(TRIALS, 1), slots * 0, [[] for _ in requests]
    last = token_ids[:, 0]
    sampler.prepare(batch, counts)
    while counts.min() < LENGTH:
        own = [last]
        for step in range(PASSES):
            own.append(sampler.sample(DRAFTER[own[-1]], step, captured=False))
        own = torch.stack(own[1:], dim=1)
        copied = Contexts(contexts.tokens.clone(), contexts.lengths.clone())
        predicted = backend.look_up(copied, slots, token_ids, own[:, :0], 1)[0][:, 0]
        drafts, replaced = backend.look_up(contexts, slots, token_ids, own, LOOKUPS, flags.int())
        settle_q(sampler, own, replaced, predicted)
        logits = TARGET[torch.cat([last[:, None], drafts], dim=1)].flatten(0, 1)
        given = {"requests": batch, "layout": layout, "positions": counts.clone()}
        result = verifier.run(StepInputs(logits=logits, drafts=drafts, **given))
        token_ids, counts = result.token_ids, counts + result.num_accepted + 1
        last = token_ids.gather(1, result.num_accepted[:, None])[:, 0]
        for reply, tokens in zip(replies, token_ids.tolist(), strict=True):
            reply += [token for token in tokens if token >= 0]
    return torch.tensor([reply[:LENGTH] for reply in replies])


def is_exact(replies):
    return fits(replies, chain(TARGET[0].exp(), TARGET.exp(), LENGTH))


@pytest.mark.parametrize("may_replace", [False, True], ids=["appended", "or in their place"])
@pytest.mark.parametrize("method", METHODS)
def test_the_joint_distribution(method, may_replace):
    assert is_exact(generate(method, may_replace))


@pytest.mark.parametrize("method", ["standard", "block"])
def test_the_biased_variants_are_caught(method):
    assert not is_exact(generate(method, True, keeping_the_drafters_q))
    assert not is_exact(generate(method, False, as_a_point_mass_where_it_agrees))


def test_coupled_replies_are_those_of_no_speculation():
    replies = generate("coupled", True)[:20].tolist()
    for seed, reply in enumerate(replies):
        tokens = [0]
        for position in range(LENGTH):
            p = TARGET[tokens[-1:]].exp()
            tokens += reference.verify(p, p[:0], [], seed, position, "coupled")
        assert reply == tokens[1:]


@pytest.mark.parametrize("method", ["standard", "block"])
def test_drafts_past_the_depth_of_q_are_one_hot(backend, method):
    draw, size = np.random.default_rng(0), 24
    batch, drafts = make_batch(size, method=method), torch.tensor(draw.integers(3, size=(size, 3)))
    rows = torch.cat([torch.zeros_like(drafts[:, :1]), drafts], dim=1)
    q_logits = DRAFTER[rows[:, :1]]
    q = DraftDistributions(q_logits, backend.summarise(q_logits, batch).contiguous(), batch.seeds)
    found = backend.verify(TARGET[rows].flatten(0, 1), None, drafts, batch, q).token_ids
    for seed, (tokens, own) in enumerate(zip(found.tolist(), drafts, strict=True)):
        whole_q = torch.cat([DRAFTER[:1].exp(), torch.eye(3)[own[1:]]])
        expected = reference.verify(
            TARGET[rows[seed]].exp(), whole_q, own.tolist(), seed, 7, method
        )
        assert tokens[: len(expected) + 1] == [*expected, -1][:4]
