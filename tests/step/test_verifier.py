"""Tests the decoding step on plain tensors."""

import pytest
import torch

from ascend_spec import sample_draft, verify
from ascend_spec.ops.interface import Fault, Hints
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.step.drafts import DraftSampler
from ascend_spec.step.faults import NanDrafts
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.verifier import Verifier
from tests.support.reference import distribution
from tests.support.rows import make_rows
from tests.support.simulation import METHODS, make_batch

CPU = torch.device("cpu")
ROW = [3.0, 2.0, 1.0, 0.0]


def batch_of(params, vocab=4, method="standard"):
    requests = [Request(id=str(seed), seed=seed, **fields) for seed, fields in enumerate(params)]
    return RequestBatch(requests, method, vocab, CPU)


def run(params, drafts, logits=None, **inputs):
    """Runs a step with a list of drafts for each request, and by default `ROW` in every row."""
    layout = RowLayout([len(tokens) + 1 for tokens in drafts], CPU)
    flat = torch.tensor([token for tokens in drafts for token in tokens], dtype=torch.int32)
    return Verifier(TorchBackend()).run(
        StepInputs(
            requests=batch_of([{"temperature": 0.0, **fields} for fields in params]),
            layout=layout,
            logits=torch.tensor([ROW] * layout.num_rows) if logits is None else logits,
            drafts=layout.drafts_by_request(flat),
            positions=torch.tensor([len(fields.get("output_token_ids", ())) for fields in params]),
            **inputs,
        )
    )


@pytest.mark.parametrize(
    ("fields", "drafts", "expected"),
    [
        ({}, [0, 0], [0, 0, 0]),
        ({"allowed_token_ids": [2, 3]}, [2, 0], [2, 2, -1]),
        ({"logit_bias": {3: 5.0}}, [3, 3], [3, 3, 3]),
        ({"bad_words": [[0, 0]]}, [0, 1], [0, 1, 0]),
        ({"bad_words": [[2, 0, 0]], "output_token_ids": [2]}, [0, 0], [0, 1, -1]),
        ({"min_tokens": 3, "stop_token_ids": {0}, "output_token_ids": [1]}, [1, 1], [1, 1, 0]),
        ({"frequency_penalty": 0.6}, [0, 0], [0, 0, 1]),
        ({"presence_penalty": 1.5, "output_token_ids": [0]}, [1, 0], [1, 0, 0]),
        ({"repetition_penalty": 4.0, "prompt_token_ids": [0]}, [1, 2], [1, 2, 0]),
    ],
)
def test_an_edit_sees_the_drafts_and_spares_the_neighbours(fields, drafts, expected):
    result = run([{}, fields, {}], [[0], drafts, []])
    assert result.token_ids.tolist() == [[0, 0, -1], expected, [0, -1, -1]]


def test_faults_get_a_filler_and_no_mask_hides_nan():
    logits = torch.tensor([ROW] * 7)
    logits[[1, 6], 3] = torch.nan  # The last row is padding.
    params = [{"allowed_token_ids": [1]}, {"allowed_token_ids": []}, {}, {}]
    under_a_grammar = torch.arange(7) == 3
    found = run(params, [[1], [], [], [0]], logits)
    assert found.faults.tolist() == [Fault.NAN, Fault.ALL_MASKED, Fault.NONE, Fault.NONE]
    assert found.token_ids.tolist() == [[0, -1], [0, -1], [0, -1], [0, 0]]
    assert logits[0].tolist() == ROW, "the edits reached the caller's logits"
    told = run([{}] * 4, [[1], [], [], [0]], nan_rows=under_a_grammar)
    assert told.faults.tolist() == [Fault.NONE, Fault.NONE, Fault.NAN, Fault.NONE]


def test_logprobs_come_from_raw_or_processed_rows():
    params = [{"temperature": 0.5, "top_k": 2, "logit_bias": {2: 4.0}}, {}]
    assert run(params, [[0], []]).logprob_logits is None
    assert run(params, [[0], []], logprobs_mode="raw_logprobs").logprob_logits.tolist() == [ROW] * 3
    processed = run(params, [[0], []], logprobs_mode="processed_logprobs").logprob_logits
    expected = [distribution([3, 2, 5, 0], 0.5, top_k=2)] * 2 + [distribution(ROW)]
    torch.testing.assert_close(processed.softmax(1), torch.stack(expected).float())


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_steps_give_the_tokens_of_the_public_functions(method, captured):
    num_reqs, depth, vocab, params = 6, 2, 300, {"temperature": 0.8, "top_p": 0.9}
    sampler = DraftSampler(TorchBackend(), method, (8, depth, vocab), torch.float32, CPU)
    verifier, requests = (
        Verifier(TorchBackend(), sampler),
        batch_of([params | {"seeded": True}] * num_reqs, vocab, method),
    )
    positions, drafts, draft = (
        torch.arange(num_reqs),
        torch.empty(num_reqs, 0, dtype=torch.int64),
        None,
    )
    target = make_rows("normal", num_reqs, vocab, 0)[:, None]
    for step in range(1, 4):
        batch = make_batch(num_reqs, method=method, positions=positions, **params)
        expected = verify(target, drafts, batch, draft_logits=draft)
        layout = RowLayout([target.shape[1]] * num_reqs, CPU)
        inputs = {"logits": target.flatten(0, 1), "drafts": drafts, "positions": positions}
        result = verifier.run(StepInputs(requests=requests, layout=layout, **inputs))
        assert result.token_ids.equal(expected.token_ids)

        positions = positions + expected.num_accepted + 1
        target = make_rows("normal", num_reqs * (depth + 1), vocab, step).view(num_reqs, -1, vocab)
        draft = target[:, :depth] + make_rows("normal", depth, vocab, 9) / 4
        # As under LM-head tensor parallelism, with more rows than there can be requests.
        padded = torch.nn.functional.pad(draft, (0, 0, 0, 0, 0, 20), value=torch.nan)
        on_top = [sampler.logits_with_draw_on_top(padded[:, i], i, captured) for i in range(depth)]
        drafts = torch.stack(on_top, 1).argmax(2)[:num_reqs]
        # A seed's text does not depend on coupled drafts, so those may skip the sort.
        hints = Hints(may_skip_filter=method == "coupled")
        batch = make_batch(num_reqs, method=method, positions=positions, hints=hints, **params)
        assert drafts.T.tolist() == [sample_draft(draft[:, i], batch, i).tolist() for i in (0, 1)]
    assert len(result.num_accepted.unique()) > 1


@pytest.mark.parametrize("method", METHODS)
def test_a_parallel_drafter_draws_what_one_pass_after_another_would(method):
    sampler = DraftSampler(TorchBackend(), method, (5, 3, 50), torch.float32, CPU)
    requests, logits = batch_of([{"top_k": 9}, {}] * 2, 50, method), make_rows("normal", 14, 50, 0)

    def drafted(draw):
        sampler.prepare(requests, torch.arange(4))
        tokens, q = draw(), sampler.distributions(requests)
        return tokens.tolist(), q and (q.logits[q.slots].tolist(), q.summaries[q.slots].tolist())

    at_once = drafted(lambda: sampler.sample(logits, 0, False, rows_per_req=3)[:12].view(4, 3))
    in_turn = drafted(
        lambda: torch.stack([sampler.sample(logits[i:12:3], i, False) for i in range(3)], 1)
    )
    assert at_once == in_turn


def test_a_request_under_a_grammar_drafts_by_argmax():
    sampler = DraftSampler(TorchBackend(), "standard", (40, 1, 4), torch.float32, CPU)
    sampler.prepare(batch_of([{"has_grammar": True}, {}] * 20), torch.arange(40))
    drafts = sampler.sample(torch.tensor([ROW] * 40), 0, captured=False)
    assert not drafts[::2].any()
    assert drafts[1::2].any()


def test_nan_drafts_are_flagged_once_and_padding_never():
    watcher = NanDrafts(4, CPU)
    assert watcher.take(2).tolist() == []
    watcher.watch(torch.tensor([[1.0], [torch.nan], [torch.nan]]))
    assert watcher.take(2).tolist() == [False, True]
    assert watcher.take(2).tolist() == [False, False]
