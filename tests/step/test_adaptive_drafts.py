"""Drafts that are sampled only while the policy wants it, in a cache with few slots."""

import pytest
import torch

from ascend_spec import SamplingBatch, sample_draft, verify
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.step.drafts import DraftSampler, draft_mode_of
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.verifier import Verifier
from tests.support.rows import make_rows
from tests.support.simulation import make_batch

CPU, VOCAB = torch.device("cpu"), 300


def batch_of(requests, method="standard"):
    return RequestBatch(requests, method, VOCAB, CPU)


def has_q(sampler, batch):
    q = sampler.distributions(batch)
    return [False] * len(batch.ids) if q is None else (q.summaries[q.slots, 0, 2] > 0).tolist()


@pytest.mark.parametrize(
    ("server", "rule", "kinds"),
    [
        (DraftMode.ARGMAX, "coupled", "argmax argmax argmax argmax argmax"),
        (DraftMode.SAMPLED, "block", "sampled sampled argmax argmax argmax"),
        (DraftMode.ADAPTIVE, "standard", "sampled coupled coupled argmax coupled"),
        (DraftMode.ADAPTIVE, "coupled", "coupled coupled coupled argmax coupled"),
    ],
)
def test_the_draft_of_a_plain_seeded_grammar_greedy_and_slotless_request(server, rule, kinds):
    fields = [{}, {"seeded": True}, {"has_grammar": True}, {"temperature": 0.0}]
    requests = [Request(id="", seed=0, **request) for request in fields]
    modes = [draft_mode_of(request, server, rule) for request in requests]
    modes.append(draft_mode_of(requests[0], server, rule, has_slot=False))
    assert [mode.value for mode in modes] == kinds.split()


@pytest.mark.parametrize("captured", [False, True])
def test_who_samples_and_no_q_outlives_its_draft(captured):
    sampler = DraftSampler(
        TorchBackend(), "standard", (8, 1, VOCAB), torch.float32, CPU, DraftMode.ADAPTIVE, 2
    )
    kinds = [{"seeded": True}, {"temperature": 0.0}, {"has_grammar": True}, {}, {}, {}, {}]
    *without_q, a, b, c, d = (Request(id=str(i), seed=i, **kind) for i, kind in enumerate(kinds))

    def sampled(requests, wanted=True):
        sampler.want(wanted)
        sampler.prepare(batch := batch_of(requests), torch.arange(len(requests)))
        logits = make_rows("normal", len(requests), VOCAB, 0) / 9
        drafts = sampler.logits_with_draw_on_top(logits, 0, captured).argmax(1)
        drawn = (drafts != logits.argmax(1)).tolist()
        assert drawn == [wanted and request.draws for request in requests]
        kept = has_q(sampler, batch)
        assert kept == has_q(sampler, batch_of(requests))
        return [request for request, is_kept in zip(requests, kept, strict=True) if is_kept]

    assert sampled([*without_q, a, b]) == [a, b]
    assert sampled([a, b, c]) == sampled([c, a, b]) == [a, b]
    assert sampled([a, b, c], wanted=False) == []
    assert sampled([a, c, d]) == [a, d]
    assert len(sampler.cache.logits) == 3
    assert sampler.coupled_request_ids == {c.id}
    sampler.release([c.id])
    assert not sampler.coupled_request_ids


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("method", ["standard", "block"])
@pytest.mark.parametrize("plain", [0, 3])
def test_each_kind_drafts_and_is_verified_as_under_its_own_rule(backend, method, plain, captured):
    kinds = [{"seeded": True}, {"has_grammar": True}, {"temperature": 0.0}, *[{}] * plain]
    requests = [Request(id=str(i), seed=i, **kind) for i, kind in enumerate(kinds)]
    count, shape = len(requests), (8, 2, VOCAB)
    sampler = DraftSampler(backend, method, shape, torch.float32, CPU, DraftMode.ADAPTIVE, 2)
    sampler.prepare(batch := batch_of(requests, method), positions := torch.arange(count))
    rules = [
        "coupled" if r.is_always_coupled or r.id in sampler.coupled_request_ids else method
        for r in requests
    ]
    assert rules.count("coupled") == 2 + bool(plain)
    target = make_rows("normal", 3 * count, VOCAB, 0).view(count, 3, VOCAB) / 4
    draft = target[:, :2] + make_rows("normal", 2, VOCAB, 9) / 8
    drafts = torch.stack([sampler.sample(draft[:, i], i, captured) for i in range(2)], 1)
    inputs = {"logits": target.flatten(0, 1), "drafts": drafts, "positions": positions}
    found = Verifier(backend, sampler, mixes_rules=True).run(
        StepInputs(requests=batch, layout=RowLayout([3] * count, CPU), **inputs)
    )
    temperature = torch.tensor([request.temperature for request in requests])
    for i, rule in enumerate(rules):
        alone = SamplingBatch(
            temperature=temperature, seeds=torch.arange(count), positions=positions, method=rule
        )
        assert drafts[i].tolist() == [sample_draft(draft[:, j], alone, j)[i] for j in range(2)]
        expected = verify(target, drafts, alone, draft_logits=draft).token_ids
        assert found.token_ids[i].tolist() == expected[i].tolist()


@pytest.mark.parametrize("method", ["standard", "block"])
@pytest.mark.parametrize("seeded", [(True, False, True, False), (True,) * 4])
def test_a_seed_is_coupled_whatever_its_neighbours_are(backend, method, seeded):
    params, positions = {"temperature": 0.8, "top_k": 40}, torch.arange(4)
    requests = [Request(id=str(i), seed=i, seeded=flag, **params) for i, flag in enumerate(seeded)]
    sampler = DraftSampler(
        backend, method, (4, 2, VOCAB), torch.float32, CPU, DraftMode.ADAPTIVE, 4
    )
    sampler.prepare(batch := batch_of(requests, method), positions)
    target = make_rows("normal", 12, VOCAB, 0).view(4, 3, VOCAB)
    draft = target[:, :2] + make_rows("normal", 2, VOCAB, 9) / 2
    drafts = torch.stack([sampler.sample(draft[:, i], i, False) for i in range(2)], 1)
    inputs = {"logits": target.flatten(0, 1), "drafts": drafts, "positions": positions}
    found = Verifier(backend, sampler, mixes_rules=True).run(
        StepInputs(requests=batch, layout=RowLayout([3] * 4, CPU), **inputs)
    )
    by_rule = {
        rule: verify(
            target,
            drafts,
            make_batch(4, method=rule, positions=positions, **params),
            draft_logits=draft,
        ).token_ids.tolist()
        for rule in (method, "coupled")
    }
    expected = [by_rule["coupled" if flag else method][i] for i, flag in enumerate(seeded)]
    assert found.token_ids.tolist() == expected != by_rule[method]
