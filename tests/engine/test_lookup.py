"""Looked-up drafts are the reference's, cost no pass of the drafter, and change no reply."""

from functools import cache

import numpy as np
import pytest

from ascend_spec.policy.choice import Choice
from tests.support import lookups, probes, shapes, steering
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.features import runs
from tests.support.host import IS_V1, extended_on_v2, on_v1, on_v2, with_dspark
from tests.support.shapes import InProcess, drafting, model_args

EXTENDED = pytest.mark.extended
FULL = with_graphs("FULL_DECODE_ONLY", [8, 16, 32])
EP2 = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
EP2 |= {"additional_config": {"enable_flashcomm1": True}}
TAIL = {"lookup_drafts": 4}
PROMPTS = ["abc", "jbobnjdlmoef" * 12, "p"]
LENGTHS = (40, 14, 25) if IS_V1 else (24, 9, 15)
GREEDY = [{"temperature": 0, "max_tokens": length} for length in LENGTHS]


def own_drafts_by_place(texts, entries):
    first = min(texts)
    return {(entry["request"] - first, entry["end"]): entry["own"] for entry in entries}


@cache
def of_three_drafts(method):
    """The texts, and the drafts that the drafter makes where K is its number of passes."""
    with Engine(
        **speculating(method), options={"lookup_drafts": 0}, async_scheduling=False
    ) as engine:
        engine.on_workers(probes.record_lookups)
        texts, entries = lookups.drafted_for(engine, PROMPTS, GREEDY)
    return [*texts.values()], own_drafts_by_place(texts, entries)


@pytest.mark.parametrize(
    ("method", "graphs"),
    [
        pytest.param("eagle3", FULL, marks=runs("looked-up drafts")),
        pytest.param("eagle3", {}, marks=EXTENDED),
        pytest.param("eagle", FULL, marks=[EXTENDED, on_v1]),
        pytest.param("mtp", FULL, marks=EXTENDED),
        pytest.param("draft_model", {}, marks=EXTENDED),
        pytest.param("dflash", FULL, marks=EXTENDED),
        pytest.param("dflash", {}, marks=EXTENDED),
        pytest.param("dspark", {} if IS_V1 else FULL, marks=[EXTENDED, with_dspark]),
    ],
    ids=lambda value: value if isinstance(value, str) else "graphs" if value else "eager",
)
def test_three_passes_and_four_lookups(method, graphs):
    args = speculating(method, 7) | graphs | {"max_num_batched_tokens": 96, "max_num_seqs": 4}
    with Engine(**args, options=TAIL, async_scheduling=False) as engine:
        assert "lookup: up to 4 drafts after the drafter's 3" in engine.log
        engine.on_workers(probes.record_lookups)
        texts, entries = lookups.drafted_for(engine, PROMPTS, GREEDY)
        engine.on_workers(probes.record_drafter_work)
        engine.generate(["abc"], temperature=0, max_tokens=20)
        (work,) = engine.on_workers(probes.recorded, "drafter_work")
        assert engine.acceptance()[-1] > 0
    lookups.assert_as_the_reference(texts, entries)

    # The drafter's cache stays right, so it drafts what it would with no lookup.
    expected_texts, expected = of_three_drafts(method)
    own = own_drafts_by_place(texts, entries)
    assert [*texts.values()] == expected_texts
    shared, count = own.keys() & expected.keys(), 3 if IS_V1 or method[0] == "d" else 1
    assert len(shared) > 4
    assert all(own[place][:count] == expected[place][:count] for place in shared)

    rows = [4] if method in ("dflash", "dspark") else [8, 1, 1]
    for passes in work[1:-1]:  # 0.35 makes no drafts in a request's last step.
        assert [in_graph for _, in_graph in passes] == [bool(graphs)] * len(rows)
        assert passes[0][0] <= rows[0] + (method == "draft_model")


def shape(name, model, method, rule, *marks, settings=None, **args):
    given = (model, rule, drafting(method, 7, model=model, **settings or {}), args)
    return pytest.param(*given, id=name, marks=[EXTENDED, *marks])


@pytest.mark.parametrize(
    ("model", "rule", "speculation", "args"),
    [
        shape("DeepSeek, EP", "deepseek", "mtp", "coupled", **EP2, **FULL),
        shape("sparse attention", "deepseek_v32", "mtp", "coupled", **FULL),
        shape("DFlash on MLA", "deepseek", "dflash", "coupled", **FULL),
        shape("Qwen3.5", "qwen3_5", "qwen3_5_mtp", "coupled", **FULL),
        shape("V4, MTP", "v4", "mtp", "coupled", settings={"enforce_eager": IS_V1}, **FULL),
        shape("V4, DSpark", "v4_dspark", "dspark", "coupled", on_v2, **FULL),
        shape("piecewise", "deepseek", "mtp", "coupled", **with_graphs("PIECEWISE", [8, 32])),
    ],
)
def test_promises(model, rule, speculation, args):
    options = TAIL | {"verification": rule}
    with Engine(**model_args(model), **speculation, options=options, **args) as engine:
        shapes.assert_promises(InProcess(engine), model, rule, tolerance=shapes.MLA_PREFILL)
        engine.on_workers(probes.record_lookups)
        lookups.assert_as_the_reference(*lookups.drafted_for(engine, PROMPTS, GREEDY))


def force(llm, *choice):
    steering.scheduler_of(llm).draft_controller.force_drafts(Choice(*choice), None)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        pytest.param("deepseek", "mtp", marks=EXTENDED),
        pytest.param("deepseek_v32", "mtp", marks=[EXTENDED, on_v2]),  # V1 has its drafter eager.
        pytest.param("target", "eagle3", marks=EXTENDED),
    ],
)
def test_auto_has_a_graph_for_each_number_of_passes(model, method):
    speculation = drafting(method, 5, False) if model != "target" else speculating(method, 5)
    args = model_args(model) | speculation | with_graphs("FULL_DECODE_ONLY", [6, 12])
    with Engine(**args, options={"draft_len_schedule": "auto"}) as engine:
        assert "did not capture" not in engine.log
        engine.on_workers(probes.record_lookups)
        engine.on_workers(probes.record_drafter_work)
        expected = engine.tokens(["abc"], temperature=0, max_tokens=18, ignore_eos=True)
        for length, count in ((5, 4), (5, 2), (3, 2), (2, 0), (5, 0)):
            for sampling in ({"temperature": 0}, {"seed": 1, "top_k": 1}):
                engine.call(force, length, True, count)
                params = [{"max_tokens": 18, **sampling}]
                texts, entries = lookups.drafted_for(engine, ["abc"], params)
                assert [text[3:] for text in texts.values()] == expected
                if count:
                    lookups.assert_as_the_reference(texts, entries)
                (work,) = engine.on_workers(probes.recorded, "drafter_work")
                assert [in_graph for _, in_graph in work[-2]] == [True] * (length - count)


SAMPLED = {"draft_sample_method": "probabilistic"}


def test_lookups_follow_each_request_through_asynchronous_steps_and_preemption():
    """A seeded text that depends on its drafts repeats too, so lookup adds no chance."""
    args = speculating("eagle3", 5, **SAMPLED) | {"num_gpu_blocks_override": 5}
    prompts = [("jbobnjdlmoef" * 11)[:length] for length in (118, 121, 3)]
    params = [{"seed": seed, "top_k": 3, "max_tokens": LENGTHS[0]} for seed in range(3)]
    with Engine(**args, options={"lookup_drafts": 3}, async_scheduling=True) as engine:
        assert " x 2 x " in engine.log, "the cache of q is as deep as the passes"
        engine.on_workers(probes.record_lookups)
        texts, entries = lookups.drafted_for(engine, prompts, params)
        assert engine.metric("num_preemptions")
        alone = engine.call(lookups.generate, prompts[1:2], [{**params[1], "ignore_eos": True}])
    lookups.assert_as_the_reference(texts, entries)
    assert [*alone.values()] == [[*texts.values()][1]]


@extended_on_v2
def test_a_drafter_that_knows_nothing_is_rescued(oracle):
    with Engine(**speculating("eagle3")) as engine:
        engine.on_workers(probes.record_lookups)
        _, healthy = lookups.drafted_for(engine, PROMPTS[:1], GREEDY[:1])
        assert not any(entry["may_replace"] is not None for entry in healthy)
        assert "long matches" not in engine.log
        engine.on_workers(probes.randomise_the_drafter)
        params = [{"temperature": 0, "max_tokens": 100}, {"top_k": 8, "max_tokens": 100}]
        lookups.drafted_for(engine, ["abc"] * 8, params[:1] * 8)
        before = InProcess(engine).counts()
        texts, entries = lookups.drafted_for(engine, ["abc"] * 2, params)
        assert engine.log.count("long matches in each request's own context now replace") == 1
        drafts, accepted = np.subtract(InProcess(engine).counts(), before)
    greedy, _ = texts
    assert texts[greedy][3:27] == oracle.greedy("abc")
    # An offline engine's sampled texts must repeat, so the policy leaves their drafts alone.
    assert {entry["request"] for entry in entries if entry["may_replace"]} == {greedy}
    lookups.assert_as_the_reference(texts, entries)
    assert accepted > drafts / 3


@EXTENDED
def test_under_sharded_sampling_a_request_joins_beside_one_that_drafts():
    sharded = {} if IS_V1 else {"enable_batch_sharded_sampling": True}
    options = TAIL | ({"sharded_sampling": True} if IS_V1 else {})
    args = speculating("eagle3", 7) | {"tensor_parallel_size": 2, "max_num_batched_tokens": 64}
    with Engine(**args, **sharded, options=options, max_num_seqs=4) as engine:
        engine.on_workers(probes.record_lookups)
        params = [{"temperature": 0, "max_tokens": 30}] * 2
        lookups.assert_as_the_reference(*lookups.drafted_for(engine, PROMPTS[:2], params))
