"""Completions have the target's joint distribution, with preemption and grammars in the mix."""

import pytest

from tests.checkpoints import encode
from tests.support import probes, steering
from tests.support.engine import Engine, speculating
from tests.support.host import IS_V1, VERIFIED_TOKENS, extended_on_v2, on_v1
from tests.support.reference import SIGNIFICANCE

# It ends just short of a KV block, so that running requests outgrow the cache.
LONG = ("ponm" * 31)[:123] + "ab"
# 0.35 runs its own kernels in an interpreter, which is far slower.
TRIALS, LENGTH = (64 if IS_V1 else 32), 36
GRAMMAR = "abcdefghij"
FILTERS = {"temperature": 1.3, "top_k": 4, "top_p": 0.9, "min_p": 0.05}
# A prompt, what the request asks for, and what that means to the oracle.
KINDS = [
    ("ab", FILTERS, FILTERS),
    (LONG, {}, {}),
    ("ab", {"regex": f"[{GRAMMAR}]{{{LENGTH + 8}}}"}, {"allowed": encode(GRAMMAR)}),
]


def p_values(engine, oracle, kinds, seeded=True, trials=TRIALS):
    """A kind's own `seed`, True or False, overrules `seeded`."""
    prompts, asked, _ = zip(*kinds * trials, strict=True)
    params = [
        {**request, "seed": seed if request.get("seed", seeded) else None}
        for seed, request in enumerate(asked)
    ]
    samples = engine.tokens(list(prompts), params, max_tokens=LENGTH, ignore_eos=True)
    return [
        oracle.p_value(prompt, samples[kind :: len(kinds)], **exact)
        for kind, (prompt, _, exact) in enumerate(kinds)
    ]


@pytest.mark.parametrize(
    ("drafter", "drafts", "verification"),
    [
        pytest.param(
            "draft_model", "probabilistic", "standard", marks=[on_v1, pytest.mark.extended]
        ),
        pytest.param("eagle3", "probabilistic", "block", marks=extended_on_v2),
        pytest.param("mtp", "probabilistic", "coupled", marks=[on_v1, pytest.mark.extended]),
        pytest.param("eagle3", "greedy", "standard", marks=[on_v1, pytest.mark.extended]),
    ],
)
def test_joint_distribution(oracle, drafter, drafts, verification):
    with Engine(
        **speculating(drafter, draft_sample_method=drafts),
        options={"verification": verification},
        num_gpu_blocks_override=32 if IS_V1 else 12,
        max_num_batched_tokens=2048,
    ) as engine:
        assert min(p_values(engine, oracle, KINDS)) > SIGNIFICANCE
        assert engine.metric("num_preemptions") > 0
        assert engine.acceptance()[0] > 0.2

        engine.on_workers(probes.bias_the_sampler)
        (biased,) = p_values(engine, oracle, [("ab", {}, {})], trials=64)
        assert biased < SIGNIFICANCE, "this test cannot see bias"


@pytest.mark.parametrize(
    ("verification", "asynchronous"),
    [
        pytest.param("standard", True, marks=extended_on_v2),
        pytest.param("block", False, marks=[on_v1, pytest.mark.extended]),
    ],
)
def test_while_the_length_and_the_kind_of_draft_change(oracle, verification, asynchronous):
    with Engine(
        **speculating("eagle3"),
        options={"verification": verification, "draft_len_schedule": "auto"},
        async_scheduling=asynchronous,
        num_gpu_blocks_override=32 if IS_V1 else 12,
        max_num_batched_tokens=2048,
        before=probes.with_draft_slots(6 if IS_V1 else 2),
    ) as engine:
        engine.call(steering.force_by_what_was_accepted)
        engine.call(steering.wait_for_grammars)
        engine.on_workers(probes.record_kinds_of_draft)
        kinds = [*KINDS, ("ab", {"seed": True}, {})]
        assert min(p_values(engine, oracle, kinds, seeded=False)) > SIGNIFICANCE
        (batches,) = engine.on_workers(probes.recorded, "kinds")
        assert {"sampled", "seeded", "grammar", "coupled_request_ids"} in batches
        first, second, third = engine.acceptance()
        assert first > second > third > 0.02

        engine.on_workers(probes.bias_the_sampler)
        assert p_values(engine, oracle, [("ab", {}, {})], seeded=False, trials=64)[0] < SIGNIFICANCE


@on_v1
@pytest.mark.parametrize(
    "drafter",
    [
        "eagle3",
        "mtp",
        *(pytest.param(d, marks=pytest.mark.extended) for d in ("draft_model", "eagle")),
    ],
)
def test_sampled_drafts_are_accepted_more_often(drafter):
    rates = {}
    for drafts in ("greedy", "probabilistic"):
        with Engine(**speculating(drafter, draft_sample_method=drafts)) as engine:
            engine.generate(["abc"] * 32, [{"seed": seed} for seed in range(32)])
            rates[drafts] = engine.acceptance()[0]
    assert rates["probabilistic"] > rates["greedy"] + 0.1


@extended_on_v2
def test_the_verifier_reads_the_q_that_each_draft_came_from():
    """The target is its own drafter, so only a stale or foreign q can cause a rejection."""
    args = speculating("draft_model", draft_sample_method="probabilistic")
    args["speculative_config"]["model"] = args["model"]
    prompts = [LONG[-length:] for length in (125, 120, 3, 117, 60) * (10 if IS_V1 else 3)]
    params = [
        {
            "seed": seed,
            "max_tokens": 5 + seed % 23,
            "temperature": 0.5 + seed % 3 / 2,
            "top_k": seed % 5,
        }
        for seed in range(len(prompts))
    ]
    for scheduling in (False, True):
        with Engine(
            **args,
            async_scheduling=scheduling,
            num_gpu_blocks_override=9 if IS_V1 else 5,
            max_num_seqs=8,
            max_num_batched_tokens=96,
        ) as engine:
            engine.generate(prompts, params, ignore_eos=True)
            assert engine.metric("num_preemptions") > 0
            drafted = engine.metric(VERIFIED_TOKENS)
            assert engine.metric("spec_decode_num_accepted_tokens") == drafted > 60
            assert "the draft-logit cache takes" in engine.log


@extended_on_v2
def test_neighbours_do_not_move_a_seed():
    with Engine(**speculating("eagle3", draft_sample_method="probabilistic")) as engine:
        (alone,) = engine.tokens(["abc"], seed=7)
        params = [{"temperature": 0}, {"top_k": 3, "max_tokens": 5}, {"seed": 7}, {"seed": 8}]
        beside = engine.tokens(["ppp", "dd", "abc", "abc"], params)
    assert beside[2] == alone
    assert beside[3] != alone
