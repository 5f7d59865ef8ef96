"""Reported faults as small inputs, in an engine whose every row of logits is [2, 1, 0]."""

import math

import numpy as np
import pytest

from ascend_spec.tools.audit.chain import TOKEN_IDS, save_model
from tests.support.engine import Engine
from tests.support.reference import fits

LOGITS = [2.0, 1.0, 0.0]
PROMPT = {"prompt_token_ids": [TOKEN_IDS[0]]}


def start(folder, **args):
    """A greedy request drafts token 0, and a sampled one any token."""
    drafter = save_model(folder / "drafter", np.tile([0.25, 0, 0], (3, 1)), poisoned=False)
    return Engine(
        model=save_model(folder / "target", np.tile(LOGITS, (3, 1)), poisoned=False),
        speculative_config={
            "method": "draft_model",
            "model": drafter,
            "num_speculative_tokens": 3,
            "draft_sample_method": "probabilistic",
        },
        skip_tokenizer_init=True,
        async_scheduling=True,
        **args,
    )


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with start(tmp_path_factory.mktemp("models")) as engine:
        yield engine


def states(engine, params, **shared):
    outputs = engine.tokens([PROMPT] * len(params), params, detokenize=False, **shared)
    return [[TOKEN_IDS.index(token) for token in tokens] for tokens in outputs]


def as_if(*logits):
    return {
        token: wanted - base for token, wanted, base in zip(TOKEN_IDS, logits, LOGITS, strict=True)
    }


def test_metrics(engine):
    params = [{"max_tokens": 5}, {"max_tokens": 2, "logit_bias": as_if(0, 1, 0)}, {"max_tokens": 1}]
    assert states(engine, params, temperature=0) == [[0] * 5, [1, 1], [0]]
    assert engine.metric("spec_decode_num_drafts") == 2
    assert engine.metric("spec_decode_num_draft_tokens") == 6
    assert engine.acceptance() == [0.5, 0.5, 0.5]


def test_penalties_see_the_drafts(engine):
    params = {"frequency_penalty": 0.2, "logit_bias": as_if(1, 0.7, 0), "max_tokens": 3}
    assert states(engine, [params] * 2, temperature=0) == [[0, 0, 1]] * 2


def test_min_p_and_logit_bias(engine):
    params = {
        "min_p": 0.25,
        "logit_bias": as_if(*map(math.log, (0.6, 0.3, 0.1))),
        "max_tokens": 100,
    }
    samples = np.ravel(states(engine, [{**params, "seed": seed} for seed in range(2)]))
    assert fits(samples, [2, 1, 0])
    assert not fits(samples, [6, 3, 1])
    assert states(engine, [{"logit_bias": {TOKEN_IDS[1]: 100}, "max_tokens": 5}]) == [[1] * 5]


def logprobs_of_token_0(engine):
    params = [{"seed": seed, "max_tokens": length} for seed, length in enumerate((20, 1, 9))]
    outputs = engine.generate(
        [PROMPT] * 3, params, temperature=0.5, top_k=2, logprobs=1, detokenize=False
    )
    rates = engine.acceptance()
    assert rates[0] < 1, "no token was recovered"
    assert rates[-1] > 0, "no token was a bonus"
    return [reported[TOKEN_IDS[0]].logprob for output in outputs for reported in output.logprobs]


def test_raw_logprobs(engine):
    assert logprobs_of_token_0(engine) == pytest.approx([-0.408] * 30, abs=1e-3)


@pytest.mark.extended
def test_processed_logprobs_in_bf16_on_the_triton_back_end(tmp_path):
    args = {
        "logprobs_mode": "processed_logprobs",
        "options": {"backend": "triton"},
        "dtype": "bfloat16",
    }
    with start(tmp_path, **args) as engine:
        assert "back end: triton" in engine.log
        assert logprobs_of_token_0(engine) == pytest.approx([-0.127] * 30, abs=1e-3)
