"""A grammar binds from the first token after the reasoning, wherever in a step that ends."""

import re

import pytest

from ascend_spec.hosts.releases import Releases
from tests.checkpoints.scripted import reciting
from tests.support.engine import Engine, speculating, thinking_up_to_l
from tests.support.host import extended_on_v2
from tests.support.traffic import run

DIGITS = {"regex": "[0-9]{3}", "temperature": 0, "max_tokens": 24}
STOCK = pytest.param({"ASCEND_SPEC": "0"}, id="stock", marks=pytest.mark.extended)


@extended_on_v2
@pytest.mark.parametrize("env", [pytest.param({}, id="plugin"), STOCK])
@pytest.mark.parametrize("asynchronous", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_three_digits_follow_deepseeks_thinking(tmp_path, asynchronous, env):
    """Left to itself the model would break the grammar. Each reply thinks for one token more."""
    thoughts = [" rain" * count for count in range(1, 9)]
    answers = [" in the town 42"] * 4 + ["4242424 in the town"] * 4
    replies = ["</think>".join(parts) for parts in zip(thoughts, answers, strict=True)]
    model = reciting(tmp_path, replies, "<think>")
    args = model.engine_args(3) | {"reasoning_parser": "deepseek_r1"}
    with Engine(**args, async_scheduling=asynchronous, env=env) as engine:
        outputs = engine.generate(model.prompts, **DIGITS)
        assert engine.acceptance()[1] > 0.1
    pairs = zip(thoughts, outputs, strict=True)
    is_bound = [
        bool(re.fullmatch(rf"{thought}</think>\d{{3}}", got.text)) for thought, got in pairs
    ]
    # 0.26 has a part of the upstream fix, and gets these replies right.
    assert all(is_bound) != bool(env and Releases(23, 25).holds()), outputs


@pytest.mark.extended
def test_sampled_and_greedy_replies_equal_those_of_no_speculation():
    sampled = [{"temperature": 1, "seed": seed, "top_k": 8} for seed in range(4)]
    requests = [(prompt, DIGITS | more) for prompt in ("zabc", "zdd") for more in [{}, *sampled]]
    coupled = thinking_up_to_l() | {"options": {"verification": "coupled"}}
    with Engine(**coupled) as engine:
        expected = engine.call(run, requests)
    assert sum(bool(re.fullmatch(r"[^l]+l\d{3}", reply.text)) for reply in expected) > 3
    with Engine(**speculating("mtp"), **coupled) as engine:
        assert engine.call(run, requests) == expected
