"""The families that only 0.35 serves, and sliding windows."""

import random
import re

import pytest

from ascend_spec.hosts import traits
from tests.checkpoints import LETTERS
from tests.engine.test_lookup import GREEDY, PROMPTS
from tests.engine.test_model_families import EP2, FULL, SHARED_DP
from tests.support import lookups, probes, shapes
from tests.support.engine import Engine, sampling_params
from tests.support.features import runs
from tests.support.host import is_patched, oldest_and_newest, on_v2
from tests.support.oracle import Oracle
from tests.support.shapes import InProcess, drafting, model_args

pytestmark = pytest.mark.extended
FAMILIES = {
    "qwen4": ("qwen3_5_mtp", "qwen4_w4a8", [on_v2, runs("Qwen4's layers")]),
    "minimax_m3": ("dspark", "minimax_m3_w8a8", [on_v2, runs("MiniMax-M3's layers")]),
    "glm5_next": ("deepseek_mtp", "glm5_next_w8a8", [on_v2, runs("GLM-5-Next's layers")]),
    "v41": ("dspark", "v41_w8a8", [on_v2, runs("DeepSeek-V4.1's layers")]),
    "windowed": ("eagle3", "windowed", [oldest_and_newest, runs("a sliding window")]),
}


def each_family(quantised=False):
    cases = [
        pytest.param(packed if quantised else model, method, marks=marks, id=model)
        for model, (method, packed, marks) in FAMILIES.items()
    ]
    return pytest.mark.parametrize(("model", "method"), cases)


@each_family()
def test_sampled_drafts_under_graphs(model, method):
    speculation = drafting(method, model=model)
    with Engine(**model_args(model), **speculation, **FULL) as engine:
        assert re.search(r"drafts: \w+, sampled\b", engine.log)
        assert "NaN can outlive" not in engine.log
        engine.on_workers(probes.replays)
        shapes.assert_promises(InProcess(engine), model, "standard")
        assert all(engine.on_workers(probes.replays))


@each_family(quantised=True)
def test_looked_up_drafts_on_two_ranks(model, method):
    """The families' recipes quantise them, and spread their experts."""
    speculation = drafting(method, 4, model=model)  # Qwen4's ring of keys has room for no more.
    options = {"lookup_drafts": 2, "verification": "coupled"}
    args = model_args(model) | ({} if model == "windowed" else EP2 | SHARED_DP)
    with Engine(**args, **speculation, options=options) as engine:
        shapes.assert_promises(InProcess(engine), model, "coupled")
        engine.on_workers(probes.record_lookups)
        lookups.assert_as_the_reference(*lookups.drafted_for(engine, PROMPTS, GREEDY))


# Three of MiniMax-M3's blocks. Repeats would give the index keys that are too close to rank.
LONG = "".join(random.Random(0).choices(LETTERS, k=300))


@pytest.mark.parametrize(
    ("model", "small_index"),
    [
        pytest.param("qwen4", {"indexer_budget": 16}, marks=on_v2),
        pytest.param("minimax_m3", {"index_topk_blocks": 2}, marks=on_v2),
        pytest.param("glm5_next", {"index_topk": 16}, marks=on_v2),
        pytest.param("v41", {"index_topk": 8, "candidate_topk_blocks": 3}, marks=on_v2),
    ],
)
def test_an_index_that_drops_keys_gives_the_references_logprobs(model, small_index):
    """The reference is transformers' model, or for DeepSeek-V4.1 the one that was trained."""

    def prompt_logprobs(llm):
        params = {"max_tokens": 1, "prompt_logprobs": 0}
        (result,) = llm.generate(LONG, sampling_params(**params), use_tqdm=False)
        return [
            top[ord(c)].logprob for c, top in zip(LONG[1:], result.prompt_logprobs[1:], strict=True)
        ]

    def mean_gap(**overrides):
        oracle = Oracle(model, **overrides)
        try:
            expected = oracle.logprobs(LONG[0], [*map(ord, LONG[1:])])
        finally:
            oracle.close()
        return sum(abs(a - b) for a, b in zip(found, expected, strict=True)) / len(found)

    overrides = {"text_config": small_index} if model in ("qwen4", "glm5_next") else small_index
    args = model_args(model) | {"hf_overrides": overrides, "max_model_len": 512}
    with Engine(**args) as engine:
        found, greedy = engine.call(prompt_logprobs), shapes.greedy(InProcess(engine))
    gap, gap_to_the_whole_index = mean_gap(**small_index), mean_gap()
    assert gap < min(0.03, gap_to_the_whole_index / 3)
    with Engine(**args, **drafting(FAMILIES[model][0], model=model)) as engine:
        shapes.assert_same(shapes.greedy(InProcess(engine)), greedy, model)


@pytest.mark.by_release
@pytest.mark.parametrize("stock", [False, True])
def test_each_layer_has_its_own_block_table_in_a_full_graph(stock):
    args = model_args("windowed") | drafting("eagle3", 3, False, "windowed") | FULL
    with Engine(**args, env={"ASCEND_SPEC": "0"} if stock else {}) as engine:
        replies = shapes.greedy(InProcess(engine))
    gap = shapes.largest_gap(replies, shapes.without_speculation("windowed")[0])
    shows = is_patched("replay_by_layer") and not traits.KEEPS_A_WINDOWED_MODELS_TABLES.holds()
    assert (gap > shapes.FP32) == (stock and shows)


@oldest_and_newest
def test_the_emulated_window_is_that_of_transformers():
    """The host lets a token see the window's count of keys before its own, so one more."""
    oracle, replies = (
        Oracle("windowed", sliding_window=9),
        shapes.without_speculation("windowed")[0],
    )
    try:
        for prompt, reply in zip(shapes.PROMPTS, replies, strict=True):
            expected = oracle.logprobs(prompt, reply.tokens)
            assert reply.logprobs == pytest.approx(expected, abs=shapes.FP32)
    finally:
        oracle.close()
