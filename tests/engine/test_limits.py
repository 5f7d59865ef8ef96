"""Drafters at the limits of a request's context, of their own, and of a step's tokens."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from ascend_spec.hosts import traits
from tests.checkpoints import checkpoint
from tests.support import probes
from tests.support.engine import Engine, EngineError, speculating, with_graphs
from tests.support.host import IS_V1, VERIFIED_TOKENS, on_v1, with_dspark

pytestmark = pytest.mark.extended
STOCK, GREEDY = {"ASCEND_SPEC": "0"}, {"temperature": 0, "ignore_eos": True}
NEAR_THE_LIMIT = ("ponm" * 64)[:246]


def drafter(kind, folder):
    if kind != "parallel draft_model":
        return speculating(kind)
    config = Path(shutil.copytree(checkpoint("draft_model"), folder / "pard"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pard_token": 1}))
    return speculating("draft_model", model=str(config.parent), parallel_drafting=True)


def assert_all_end_at_the_limit(engine, oracle, limit):
    for cut in (0, 1, 2, 3):  # So that the last steps begin at every distance from it.
        prompts = [NEAR_THE_LIMIT[cut:], "abc"]
        replies = engine.generate(prompts, [{"max_tokens": None}, {"max_tokens": 20}], **GREEDY)
        assert [reply.finish_reason for reply in replies] == ["length"] * 2
        expected = [oracle.greedy(prompts[0], limit - len(prompts[0])), oracle.greedy("abc", 20)]
        assert [list(reply.token_ids) for reply in replies] == expected


@pytest.mark.parametrize(
    ("kind", "limit", "args"),
    [
        ("dflash", 256, {}),
        ("dflash", 255, {"async_scheduling": False}),
        ("dflash", 256, with_graphs("FULL_DECODE_ONLY", [8])),
        pytest.param("dspark", 256, {}, marks=with_dspark),
        ("eagle3", 256, {}),
        ("draft_model", 256, {}),
        pytest.param("parallel draft_model", 256, {}, marks=on_v1),
    ],
    ids=str,
)
def test_a_request_and_its_neighbour_end_at_a_limit_of_whole_blocks(
    oracle, tmp_path, kind, limit, args
):
    with Engine(**drafter(kind, tmp_path), max_model_len=limit, **args) as engine:
        assert_all_end_at_the_limit(engine, oracle, limit)


@on_v1
def test_the_stock_host_dies_there_or_stops_drafting(oracle):
    dies = not traits.SKIPS_DRAFTS_AT_THE_LIMIT.holds()
    with (
        Engine(**speculating("dflash"), async_scheduling=False, env=STOCK) as engine,
        pytest.raises(EngineError, match=r"out of bounds|past") if dies else nullcontext(),
    ):
        assert_all_end_at_the_limit(engine, oracle, 256)


@on_v1
def test_a_block_drafters_neighbour_at_the_limit_changes_no_draft():
    def first_drafts(*neighbours):
        engine.on_workers(probes.record_drafts)
        engine.generate(["abc", *neighbours], max_tokens=1, **GREEDY)
        (steps,) = engine.on_workers(probes.recorded, "drafts")
        return steps[0][0]

    with Engine(**speculating("dflash")) as engine:
        assert first_drafts("ponm" * 63 + "ab") == first_drafts()


@pytest.mark.parametrize("asynchronous", [True, False])
def test_no_drafts_past_the_drafters_own_limit(oracle, asynchronous):
    long = "ponm" * 12
    args = speculating("eagle3", max_model_len=32) | {"async_scheduling": asynchronous}
    with Engine(**args) as engine:
        assert engine.tokens([long], max_tokens=12, **GREEDY) == [oracle.greedy(long, 12)]
        assert engine.metric(VERIFIED_TOKENS) == 0
        assert engine.tokens([long, "abc"], **GREEDY) == [*map(oracle.greedy, [long, "abc"])]
        assert engine.metric("spec_decode_num_accepted_tokens") > 5, "a neighbour keeps its drafts"


@pytest.mark.parametrize("method", ["dflash", pytest.param("dspark", marks=with_dspark)])
@pytest.mark.parametrize(("requests", "drafts", "budget"), [(8, 3, 28), (512, 8, 4096)])
def test_a_token_budget_below_the_queries_of_all_requests(oracle, method, requests, drafts, budget):
    if method == "dspark" and drafts != 3:
        pytest.skip("the tiny head has a block of three")
    limits = {"max_num_seqs": requests, "max_num_batched_tokens": budget}
    prompts = [*"abcdefgh"]
    with Engine(**speculating(method, drafts), **limits) as engine:
        assert engine.tokens(prompts, max_tokens=6, **GREEDY) == [
            oracle.greedy(prompt, 6) for prompt in prompts
        ]
        assert (f"lowered from {requests} to {budget // (drafts + 1)}" in engine.log) == IS_V1
