"""DSpark and DFlash, which draft a whole block in one pass."""

from functools import partial

import pytest

from ascend_spec.hosts.releases import Releases
from tests.checkpoints import checkpoint
from tests.engine.test_distributions import KINDS, p_values
from tests.support import probes, shapes, steering
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.features import runs
from tests.support.host import IS_V1, on_v2, only_with, with_dspark
from tests.support.reference import SIGNIFICANCE

EXTENDED = pytest.mark.extended
FULL = with_graphs("FULL_DECODE_ONLY", [8, 16, 32])
REDUCED = {"model": "block_dspark_reduced"}
TRIALS = 32 if IS_V1 else 8
PROMPTS = ["abc", "p", "ponm" * 35]


def drafting(method, model=None, **settings):
    return speculating(method, **{"model": checkpoint(model)} if model else {}, **settings)


def accepted(engine, sampled, trials, **params):
    """Returns the accepted tokens for each draft. A seed makes each request `coupled`."""
    engine.call(steering.force, [(3, sampled)])
    deployment = shapes.InProcess(engine)
    before = deployment.counts()
    seeds = [{"seed": seed} if params.get("seeded") else {} for seed in range(trials)]
    replies = engine.tokens(["abc"] * trials, seeds, max_tokens=32, ignore_eos=True)
    drafts, kept = (now - then for now, then in zip(deployment.counts(), before, strict=True))
    return kept / drafts, replies


def case(name, method, *marks, settings=None, **args):
    return pytest.param(method, settings or {}, args, id=name, marks=marks)


@pytest.mark.parametrize(
    ("method", "settings", "args"),
    [
        case("DSpark, graphs", "dspark", with_dspark, EXTENDED, runs("dspark drafts"), **FULL),
        case("DSpark, TP", "dspark", with_dspark, EXTENDED, tensor_parallel_size=2),
        # Earlier hosts cannot run such a head themselves.
        case("reduced vocabulary", "dspark", only_with(Releases(30)), EXTENDED, settings=REDUCED),
        case("top-k", "dspark", on_v2, EXTENDED, settings={"dspark_draft_topk": 8}),
        case("DFlash, graphs", "dflash", EXTENDED, **FULL),
        case("DFlash, TP", "dflash", EXTENDED, tensor_parallel_size=2),
    ],
)
def test_replies_are_the_targets_and_drawn_drafts_gain(oracle, method, settings, args):
    with Engine(**drafting(method, **settings), max_num_seqs=8, **args) as engine:
        assert f"drafts: {method}, sampled" in engine.log
        assert engine.tokens(PROMPTS, temperature=0, max_tokens=12) == [
            oracle.greedy(prompt, 12) for prompt in PROMPTS
        ]
        # A top-k leaves a smaller gain, which takes more drafts to show.
        accepted_by = partial(
            accepted, engine, trials=48 if "dspark_draft_topk" in settings else TRIALS
        )
        by_argmax, texts = accepted_by(sampled=False, seeded=True)
        coupled, same_texts = accepted_by(sampled=True, seeded=True)
        assert same_texts == texts
        assert texts[1] == oracle.coupled("abc", 32, seed=1)
        # DFlash draws each draft without seeing the one before, so its later ones gain little.
        margin = 1.0 if method == "dflash" else 1.15
        assert min(coupled, accepted_by(sampled=True)[0]) > margin * by_argmax

        engine.on_workers(probes.break_the_drafter)
        assert engine.tokens(["abc"], temperature=0, max_tokens=8) == [oracle.greedy("abc", 8)]
        assert "drafts held NaN" in engine.log


@EXTENDED
@pytest.mark.parametrize(
    ("method", "settings", "rule"),
    [
        pytest.param("dspark", {}, "standard", marks=with_dspark),
        pytest.param("dspark", REDUCED, "block", marks=only_with(Releases(30))),
        pytest.param("dspark", {"draft_sample_method": "probabilistic"}, "standard", marks=on_v2),
        ("dflash", {}, "block"),
    ],
)
def test_joint_distribution(oracle, method, settings, rule):
    options = {"verification": rule}
    with Engine(**drafting(method, **settings), options=options) as engine:
        assert min(p_values(engine, oracle, KINDS, seeded=False)) > SIGNIFICANCE
        assert engine.acceptance()[0] > 0.3

        engine.on_workers(probes.bias_the_sampler)
        assert p_values(engine, oracle, [("ab", {}, {})], seeded=False, trials=80)[0] < SIGNIFICANCE


@EXTENDED
@pytest.mark.parametrize("method", [pytest.param("dspark", marks=with_dspark), "dflash"])
def test_a_schedule_verifies_the_first_drafts_in_full_graphs(oracle, method):
    args = drafting(method, enforce_eager=IS_V1) | FULL | {"max_num_seqs": 4}
    with Engine(**args, options={"draft_len_schedule": "auto"}) as engine:
        engine.call(steering.force, [(k, True) for k in (0, 2, 1, 3, 0, 3) for _ in range(3)])
        engine.on_workers(probes.record_steps)
        params = [{"temperature": 0}, {"seed": 1}]
        assert engine.tokens(["abc"] * 2, params, max_tokens=48, ignore_eos=True) == [
            oracle.greedy("abc", 48),
            oracle.coupled("abc", 48, seed=1),
        ]
        decoding = engine.on_workers(probes.recorded, "steps")[0][2:]
        assert {step["rows"][0] for step in decoding} == {1, 2, 3, 4}
        assert all(step["replays"] for step in decoding if len(set(step["rows"])) == 1)
        assert engine.acceptance()[0] > 0.5


def verify_half_of_the_drafts(worker):
    """Stands for the host's timings, and counts the steps whose rows only the device knows."""
    runner, worker.device_layouts = worker.model_runner, 0
    manager, budget_of = runner.adaptive_verification, runner.adaptive_verification.get_num_tokens

    def half(tokens, drafts):
        budget_of(tokens, drafts)
        scheduled, others, _ = manager._batch_budget
        manager._batch_budget = scheduled, others, sum(scheduled.values()) // 2
        return sum(others.values()) + manager._batch_budget[2]

    def count(inputs):
        worker.device_layouts += type(inputs.layout).__name__ == "DeviceRowLayout"

    manager.get_num_tokens = half
    probes.before(probes.verifier_of(worker), "verify", count)


@on_v2
@EXTENDED
@pytest.mark.parametrize("method", ["dspark", "eagle3"])
@runs("adaptive verification")
def test_the_hosts_adaptive_verification(oracle, method):
    args = drafting(method, enable_adaptive_verification=True) | FULL | {"max_num_seqs": 8}
    with Engine(**args, max_num_batched_tokens=256) as engine:
        assert "rule: standard" in engine.log
        engine.on_workers(verify_half_of_the_drafts)
        params = [{"temperature": 0, "logprobs": 1}, {"seed": 1}, {}]
        params += [{"temperature": 0, "logit_bias": {ord("a"): -99.0}, "frequency_penalty": 1e-9}]
        greedy, seeded, _, biased = engine.generate(["abc"] * 4, params, ignore_eos=True)
        assert greedy.token_ids == oracle.greedy("abc")
        assert [list(top) for top in greedy.logprobs] == [[token] for token in greedy.token_ids]
        assert seeded.token_ids == oracle.coupled("abc", 24, seed=1)
        assert biased.token_ids == oracle.greedy(
            "abc", edit=lambda logits, *_: logits[ord("a")].sub_(99)
        )
        assert min(p_values(engine, oracle, [KINDS[0], KINDS[2]], seeded=False)) > SIGNIFICANCE
        assert engine.on_workers(probes.recorded, "device_layouts")[0] > 20
        assert engine.acceptance()[0] > 0.3

        engine.on_workers(probes.bias_the_sampler)
        assert p_values(engine, oracle, [("ab", {}, {})], seeded=False, trials=80)[0] < SIGNIFICANCE
