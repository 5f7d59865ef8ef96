"""Tests the values of masks, bias and penalties over many steps, and what they cost."""

import random

import pytest
import torch

from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.sampling import batch
from ascend_spec.step.inputs import StepInputs
from ascend_spec.step.layout import RowLayout
from ascend_spec.step.requests import Request, RequestBatch
from ascend_spec.step.verifier import Verifier
from ascend_spec.tools.bench.counting import count_work

CPU = torch.device("cpu")


def step(verifier, requests, drafts, logits):
    """Returns the edited logits."""
    layout = RowLayout([len(tokens) + 1 for tokens in drafts], CPU)
    flat = torch.tensor([token for tokens in drafts for token in tokens], dtype=torch.int32)
    inputs = StepInputs(
        requests=requests,
        layout=layout,
        logits=logits,
        drafts=layout.drafts_by_request(flat),
        positions=torch.tensor([len(request.output_token_ids) for request in requests.requests]),
        logprobs_mode="processed_logits",
    )
    return verifier.run(inputs).logprob_logits


def greedy(**fields):
    return Request(id="", seed=0, temperature=0.0, **fields)


def by_hand(row, request, output):
    edited = []
    for token, logit in enumerate(row.tolist()):
        logit += request.logit_bias.get(token, 0)
        if token in output or token in request.prompt_token_ids:
            logit *= request.repetition_penalty ** (-1 if logit > 0 else 1)
        logit -= request.frequency_penalty * output.count(token)
        logit -= request.presence_penalty * (token in output)
        banned = (
            (request.allowed_token_ids is not None and token not in request.allowed_token_ids)
            or any([*output, token][-len(word) :] == word for word in request.bad_words)
            or (token in request.stop_token_ids and len(output) < request.min_tokens)
        )
        edited.append(-torch.inf if banned else logit)
    return edited


@pytest.mark.parametrize("vocab", [3, 40])
def test_edits_hold_while_requests_come_grow_and_go(vocab):
    draw, generator = random.Random(vocab), torch.Generator().manual_seed(0)

    def tokens(least, most):
        return draw.choices(range(vocab), k=draw.randint(least, most))

    def new_request():
        fields = {
            "repetition_penalty": draw.choice([0.5, 1.7]),
            "frequency_penalty": draw.uniform(-2, 2),
            "presence_penalty": draw.uniform(-2, 2),
            "logit_bias": {token: draw.uniform(-3, 3) for token in tokens(0, 3)},
            "allowed_token_ids": tokens(1, 30),
            "bad_words": [tokens(1, 6) for _ in range(draw.randint(1, 4))],
            "min_tokens": draw.randint(1, 12),
        }
        return greedy(
            **{name: value for name, value in fields.items() if draw.random() < 0.4},
            stop_token_ids=tokens(0, 2),
            prompt_token_ids=[*tokens(0, 9), vocab],  # An image's token may lie past the logits.
            output_token_ids=tokens(0, 3),
        )

    verifier, running = Verifier(TorchBackend()), []
    for _ in range(150):
        if not running or draw.random() < 0.4:
            running = [request for request in running if draw.random() < 0.85] + [new_request()]
            draw.shuffle(running)
            requests = RequestBatch(running, "standard", vocab, CPU)
        most = draw.choice([0, 3, 3])
        drafts = [tokens(0, most) for _ in running]
        rows = [
            (request, [*request.output_token_ids, *drafted[:count]])
            for request, drafted in zip(running, drafts, strict=True)
            for count in range(len(drafted) + 1)
        ]
        logits = torch.randn(len(rows), vocab, generator=generator)
        expected = [by_hand(row, *history) for row, history in zip(logits, rows, strict=True)]
        torch.testing.assert_close(step(verifier, requests, drafts, logits), torch.tensor(expected))
        for request in running:
            request.output_token_ids.extend(tokens(0, 4))


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_a_penalty_past_fp32_makes_no_nan(penalty):
    fields = {"allowed_token_ids": [0, 1], "prompt_token_ids": [0, 1, 2]}
    requests = RequestBatch([greedy(repetition_penalty=penalty, **fields)], "standard", 3, CPU)
    edited = step(Verifier(TorchBackend()), requests, [[]], torch.tensor([[0.0, 1.0, 2.0]]))
    assert not edited.isnan().any()


SHORT = {"repetition_penalty": 1.1, "prompt_token_ids": range(20), "bad_words": [[1, 2, 3]]}
LONG = {
    "a prompt": {"prompt_token_ids": range(4000)},
    "an output": {"output_token_ids": range(4000)},
    "a bad word": {"bad_words": [[1, 2, 3]] * 1000 + [[5] * 1000]},
    "allowed tokens": {"allowed_token_ids": range(4000)},
}


@pytest.mark.parametrize("long", LONG.values(), ids=LONG)
def test_a_long_request_adds_the_same_work_to_any_batch(long):
    def work(num_reqs, first):
        requests = [greedy(**SHORT | first), *(greedy(**SHORT) for _ in range(num_reqs - 1))]
        inputs = RequestBatch(requests, "standard", 4000, CPU), [[1, 2, 3]] * num_reqs
        logits = torch.zeros(4 * num_reqs, 4000)
        return count_work(lambda: step(Verifier(TorchBackend()), *inputs, logits))

    for num_reqs in (1, 64):
        with_it, without = work(num_reqs, long), work(num_reqs, {})
        # Padding 64 requests to its length would take 8 MB for the indices alone.
        assert with_it.peak_temporary_bytes - without.peak_temporary_bytes < 4000 * 200
        assert 0 < with_it.bytes_loaded - without.bytes_loaded < 4000 * 1000


def test_a_history_is_uploaded_once(monkeypatch):
    uploaded, to_device = [], batch.to_device
    monkeypatch.setattr(
        batch,
        "to_device",
        lambda tensor, device: uploaded.append(tensor.numel()) or to_device(tensor, device),
    )
    history = {"prompt_token_ids": range(2000), "output_token_ids": [*range(2000, 4000)]}
    running, verifier, totals = [greedy(**SHORT | history)], Verifier(TorchBackend()), []
    for index in range(4):
        requests = RequestBatch([*running], "standard", 5000, CPU)
        step(verifier, requests, [[]] * len(running), torch.zeros(len(running), 5000))
        totals.append(sum(uploaded))
        uploaded.clear()
        running[0].output_token_ids.append(4000 + index)
        running.append(greedy(**SHORT))
    assert totals[0] > 4000
    assert max(totals[1:]) < 200
