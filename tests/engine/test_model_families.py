"""The models that clusters serve, in one process."""

import re
from functools import cache

import pytest

from ascend_spec.hosts.releases import Releases
from tests.checkpoints import POISON, checkpoint
from tests.support import probes, shapes
from tests.support.engine import Engine, with_graphs
from tests.support.features import runs
from tests.support.host import (
    IS_V1,
    SLICES_FOR_THE_DRAFTER,
    oldest_and_newest,
    on_v1,
    on_v2,
    only_with,
)
from tests.support.oracle import Oracle
from tests.support.shapes import InProcess, drafting, model_args

FULL = with_graphs("FULL_DECODE_ONLY", [8, 16])
TP2 = {"tensor_parallel_size": 2, "additional_config": {"enable_flashcomm1": True}}
EP2 = {**TP2, "enable_expert_parallel": True}
SHARED_DP = {"additional_config": {"enable_flashcomm1": True, "enable_shared_expert_dp": True}}
DSA_CP = {"additional_config": {"enable_flashcomm1": True, "enable_dsa_cp": True}}
SPLIT_BY_TOKEN = only_with(Releases(23, 23)), runs("sparse-attention CP")
V4, W8A8, W4A8 = "DeepSeek-V4's attention", "W8A8_DYNAMIC weights", "W4A8_DYNAMIC weights"
EAGER = {"enforce_eager": True}
EXTENDED = pytest.mark.extended


def shape(name, model, method, rule, *marks, settings=None, in_ci=False, **args):
    """Greedy replies are checked under any rule, so a shape has one, and most have `coupled`."""
    extended = [] if in_ci else [EXTENDED]
    given = (model, rule, (method, settings or {}), args)
    return pytest.param(*given, id=f"{name}, {rule}", marks=[*marks, *extended])


@cache
def plain_drafts(model, method):
    with Engine(**model_args(model), **drafting(method, model=model)) as engine:
        return greedy_drafts(engine)


def splits_attention_by_token(worker):
    modules = worker.model_runner.get_model().modules()
    parts = (part for module in modules for part in (module, getattr(module, "impl", None)))
    return any(getattr(part, "enable_dsa_cp", False) is True for part in parts)


def greedy_drafts(engine):
    engine.on_workers(probes.record_drafts)
    engine.generate(["abc", "hello"], temperature=0, max_tokens=9)
    first, *others = engine.on_workers(probes.recorded, "drafts")
    assert all(drafts == first for drafts in others), "the ranks drafted different tokens"
    return first


@pytest.mark.parametrize(
    ("model", "rule", "drafter", "args"),
    [
        shape("DeepSeek, K=1", "deepseek", "deepseek_mtp", "coupled", settings={"drafts": 1}),
        shape(
            *("DeepSeek, graphs", "deepseek", "deepseek_mtp", "standard"),
            runs("MLA", "full-decode graphs"),
            **FULL,
        ),
        shape(
            *("DeepSeek, EP", "deepseek", "mtp", "standard" if IS_V1 else "coupled"),
            runs("tensor parallelism", "expert parallelism", "FlashComm1"),
            **EP2,
        ),
        shape("EP, graphs", "deepseek", "mtp", "coupled", on_v1, in_ci=True, **EP2, **FULL),
        shape("eager drafter", "deepseek", "mtp", "coupled", on_v1, settings=EAGER, **EP2, **FULL),
        shape("W8A8", "deepseek_w8a8", "deepseek_mtp", "coupled", runs(W8A8), **FULL),
        shape("W4A8", "deepseek_w4a8", "deepseek_mtp", "standard", runs(W4A8), **FULL),
        shape("sparse", "deepseek_v32", "mtp", "coupled", runs("sparse attention"), **FULL),
        shape("sparse, CP", "deepseek_v32", "mtp", "coupled", *SPLIT_BY_TOKEN, **EP2 | DSA_CP),
        shape(
            "sparse, CP, graphs",
            "deepseek_v32",
            "deepseek_mtp",
            "standard",
            *SPLIT_BY_TOKEN,
            **EP2 | DSA_CP | FULL,
        ),
        shape(
            "V4, CP", "v4", "mtp", "coupled", *SPLIT_BY_TOKEN, settings=EAGER, **EP2 | DSA_CP | FULL
        ),
        shape("EAGLE3 on MLA", "deepseek", "eagle3", "coupled", **FULL),
        shape("DFlash on MLA", "deepseek", "dflash", "coupled", runs("dflash drafts"), **FULL),
        shape("DFlash on MLA", "deepseek", "dflash", "standard", on_v1, **FULL),
        shape(
            *("Qwen3.5, graphs", "qwen3_5", "qwen3_5_mtp", "coupled", runs("hybrid GDN")),
            **FULL,
        ),
        shape("Qwen3.5, TP", "qwen3_5", "qwen3_5_mtp", "standard", on_v1, **TP2),
        shape(
            *("V4, MTP", "v4", "mtp", "standard", oldest_and_newest, runs(V4)),
            # 0.23 traces this drafter with a wrong shape, which a stand-in cannot follow.
            settings=EAGER if IS_V1 else {},
            **FULL,
        ),
        shape("V4, DSpark", "v4_dspark", "dspark", "coupled", on_v2, in_ci=True),
        shape("V4, DSpark, graphs", "v4_dspark", "dspark", "standard", on_v2, **FULL),
        shape(
            *("V4 as its recipes have it", "v4_w8a8", "mtp", "coupled", oldest_and_newest),
            runs("shared-expert DP"),
            settings=EAGER,
            **EP2 | SHARED_DP | FULL,
        ),
    ],
)
def test_promises(model, rule, drafter, args):
    speculation = drafting(drafter[0], model=model, **drafter[1])
    with Engine(
        **model_args(model), **speculation, options={"verification": rule}, **args
    ) as engine:
        assert re.search(r"drafts: \w+, sampled\b", engine.log)
        engine.on_workers(probes.replays)
        shapes.assert_promises(InProcess(engine), model, rule)
        assert all(engine.on_workers(probes.replays)) == ("compilation_config" in args)
        # V4's caches share their memory, so one's numbers can read as NaN in another's dtype.
        assert model.startswith("v4") or not any(engine.on_workers(probes.cache_holds_nan))
        if "enable_dsa_cp" in args.get("additional_config", ()):
            assert all(engine.on_workers(splits_attention_by_token))
        if "tensor_parallel_size" in args and (model, rule) == ("deepseek", "coupled"):
            assert ("with sequence parallelism" in engine.log) == SLICES_FOR_THE_DRAFTER
            steps = zip(greedy_drafts(engine), plain_drafts(model, drafter[0]), strict=True)
            assert all(padded[: len(plain)] == plain for padded, plain in steps)


@EXTENDED
def test_argmax_drafts_do_not_pass_for_sampled_ones():
    speculation = drafting("mtp", sampled=False, draft_sample_method="greedy")
    with Engine(**model_args("deepseek"), **speculation) as engine:
        assert not shapes.drafts_are_sampled(InProcess(engine))


@pytest.mark.parametrize("model", ["deepseek", "qwen3_5"])
@EXTENDED
def test_the_emulated_model_is_that_of_transformers(model):
    oracle = Oracle(model)
    try:
        for prompt, reply in zip(shapes.PROMPTS, shapes.without_speculation(model)[0], strict=True):
            first, *later = oracle.logprobs(prompt, reply.tokens)
            assert reply.logprobs[0] == pytest.approx(first, abs=shapes.MLA_PREFILL)
            assert reply.logprobs[1:] == pytest.approx(later, abs=shapes.FP32)
    finally:
        oracle.close()


@on_v2  # The first release whose transformers has this model.
@EXTENDED
def test_the_emulated_deepseek_v4_is_that_of_transformers():
    oracle = Oracle("v4")
    try:
        for prompt, reply in zip(shapes.PROMPTS, shapes.without_speculation("v4")[0], strict=True):
            expected = oracle.logprobs(prompt, reply.tokens)
            assert reply.logprobs == pytest.approx(expected, abs=shapes.BF16 / 3)
    finally:
        oracle.close()


@oldest_and_newest
@EXTENDED
def test_deepseek_v4_when_its_index_drops_entries():
    args = model_args("v4") | {"hf_overrides": {"index_topk": 2}}
    with Engine(**args) as engine:
        expected = shapes.greedy(InProcess(engine))
    assert expected[3].logprobs != shapes.without_speculation("v4")[0][3].logprobs
    with Engine(**args, **drafting("mtp")) as engine:
        shapes.assert_same(shapes.greedy(InProcess(engine)), expected, "v4")


@EXTENDED
def test_sparse_attention_past_the_size_of_its_index():
    def reply(model, **args):
        args |= {"dtype": "bfloat16", "max_model_len": 4096, "max_num_seqs": 4}
        with Engine(model=checkpoint(model), **args) as engine:
            prompt = "abcdefghijklmnop" * 160 + "ab"
            return InProcess(engine).complete([prompt], [{}], temperature=0, max_tokens=16)

    expected = reply("deepseek_v32")
    shapes.assert_same(reply("deepseek_v32", **drafting("mtp"), **FULL), expected, "deepseek_v32")
    assert reply("deepseek")[0].logprobs != expected[0].logprobs, "no key was dropped"


@on_v1
def test_a_block_stays_taken_until_it_is_zeroed():
    def fail_and_step(llm):
        from tests.support.engine import sampling_params

        engine, taken = llm.llm_engine, []
        pool = engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        free = pool.get_num_free_blocks()
        engine.add_request("0", POISON * 140, sampling_params())
        while engine.has_unfinished_requests():
            engine.step()
        # An idle engine may be asleep, so the wipe waits for the next request.
        engine.add_request("1", "abc", sampling_params(temperature=0, max_tokens=8))
        for _ in range(16):
            (has_nan,) = llm.collective_rpc(probes.cache_holds_nan)
            taken.append((has_nan, free - pool.get_num_free_blocks()))
            engine.step()
        llm.generate(POISON, use_tqdm=False)
        return taken, llm.reset_prefix_cache()

    with Engine(**model_args("deepseek"), **drafting("mtp")) as engine:
        taken, was_reset = engine.call(fail_and_step)
    assert (taken[0], taken[-1]) == ((True, 2), (False, 0))
    assert (True, 0) not in taken
    assert was_reset
