"""With every drafter, a request gets what the target alone would give it."""

import re

import pytest
import torch

from tests.checkpoints import EOS, LETTERS, encode
from tests.support.engine import Engine, speculating
from tests.support.features import runs
from tests.support.host import IS_V1, extended_on_v2, on_v1

PROMPTS = ["abc", "p", "hello, world", "ponm" * 35, "dd", "jbobnjdlmoefjbobnj"]
DRAFTERS = [
    pytest.param(("ngram", {}), id="ngram", marks=[extended_on_v2, runs("ngram drafts")]),
    pytest.param(
        ("draft_model", {"async_scheduling": False}),
        id="draft_model, sync",
        marks=[extended_on_v2, runs("draft_model drafts")],
    ),
    pytest.param(("draft_model", {"async_scheduling": True}), id="draft_model", marks=on_v1),
    pytest.param(
        ("eagle", {"async_scheduling": False}),
        id="eagle, sync",
        marks=[on_v1, runs("eagle drafts")],
    ),
    pytest.param(("eagle3", {}), id="eagle3", marks=runs("eagle3 drafts")),
    pytest.param(("mtp", {}), id="mtp", marks=runs("mtp drafts", "GQA")),
]


@pytest.fixture(scope="module", params=DRAFTERS)
def engine(request):
    method, args = request.param
    # The small budget splits the long prompt over several steps.
    with Engine(**speculating(method), max_num_batched_tokens=64, max_num_seqs=8, **args) as engine:
        engine.method = method
        yield engine


def test_greedy_text_is_the_targets(engine, oracle):
    assert engine.tokens(PROMPTS, temperature=0) == [oracle.greedy(prompt) for prompt in PROMPTS]
    assert engine.acceptance()[0] > (0.1 if engine.method == "ngram" else 0.5)


def test_one_summary_says_what_runs(engine):
    lines = [r"ascend_spec \S+ on vllm-ascend \S+ is on\.", "K: 3", f"drafts: {engine.method}, .+"]
    lines += ["lookup: .+", "rule: standard.*", r"back end: \w+, because .+", r"patches: \w+.*"]
    assert len(re.findall("\n.*  ".join(lines), engine.log)) == 1


def penalise(repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0):
    def edit(logits, prompt, output):
        for token in {*prompt, *output}:
            logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
            logits[token] -= frequency_penalty * output.count(token)
            logits[token] -= presence_penalty * (token in output)

    return edit


def ban_words(bad_words):
    def edit(logits, prompt, output):
        for *start, last in map(encode, bad_words):
            if output[len(output) - len(start) :] == start:
                logits[last] = -torch.inf

    return edit


def allow(allowed_token_ids):
    def edit(logits, prompt, output):
        logits[[token not in allowed_token_ids for token in range(len(logits))]] = -torch.inf

    return edit


def add_bias(logit_bias):
    def edit(logits, prompt, output):
        logits[list(logit_bias)] += torch.tensor(list(logit_bias.values()))

    return edit


EDITS = [
    (penalise, {"frequency_penalty": 0.9}),
    (penalise, {"presence_penalty": 1.5, "repetition_penalty": 1.3}),
    (ban_words, {"bad_words": ["njd", "bob", "m", "fjbo"]}),
    (allow, {"allowed_token_ids": encode("bdjlno")}),
    (add_bias, {"logit_bias": {ord("a"): 3.0, ord("o"): -4.0}}),
]


def test_penalties_masks_and_bias_see_the_drafts(engine, oracle):
    prompts = ["abc", "jbobnjdlmoefjbobnj"][: 1 + IS_V1]
    cases = [(prompt, edit, params) for prompt in prompts for edit, params in EDITS]
    expected = [oracle.greedy(prompt, edit=edit(**params)) for prompt, edit, params in cases]
    assert not any(
        tokens == oracle.greedy(case[0]) for tokens, case in zip(expected, cases, strict=True)
    )
    prompts, _, params = zip(*cases, strict=True)
    assert engine.tokens(list(prompts), params, temperature=0) == expected


def test_min_tokens_ends_exactly_where_it_should(engine, oracle):
    params = [{"min_tokens": count, "logit_bias": {EOS: 100}} for count in range(7)]
    expected = [[*oracle.greedy("abc", count), EOS] for count in range(7)]
    assert engine.tokens(["abc"] * 7, params, temperature=0) == expected


def test_a_grammar_that_takes_over_inside_the_draft(engine, oracle):
    free = bytes(oracle.greedy("abc", 6)).decode()
    params = [{"regex": f"[{LETTERS}]{{{count}}}[XY]Z"} for count in range(1, 7)]
    for count, output in enumerate(engine.generate(["abc"] * 6, params, temperature=0), start=1):
        assert re.fullmatch(f"{free[:count]}[XY]Z", output.text)
        assert output.finish_reason == "stop"


def test_logprobs_are_the_targets(engine, oracle):
    params = [{"temperature": 0, "logprobs": 2}, {"temperature": 0.7, "seed": 1, "logprobs": 3}, {}]
    outputs = engine.generate(["abc"] * 3, params, max_tokens=12)
    assert outputs[2].logprobs is None
    for output, request in zip(outputs[:2], params, strict=False):
        assert len(output.logprobs) == 12
        for end, reported in enumerate(output.logprobs):
            (logits,) = oracle.logits([encode("abc") + list(output.token_ids[:end])])
            wanted = {*logits.topk(request["logprobs"]).indices.tolist(), output.token_ids[end]}
            expected = {token: float(logits.log_softmax(0)[token]) for token in wanted}
            actual = {token: entry.logprob for token, entry in reported.items()}
            assert actual == pytest.approx(expected, abs=1e-3)


def test_unseeded_requests_differ(engine):
    assert len({tuple(tokens) for tokens in engine.tokens(["abc"] * 4, max_tokens=12)}) == 4


def test_generation_reaches_the_context_limit(engine, oracle):
    prompts = [("ponm" * 64)[:length] for length in (246, 251, 255)]
    expected = [oracle.greedy(prompt, 256 - len(prompt)) for prompt in prompts]
    assert engine.tokens(prompts, temperature=0) == expected
