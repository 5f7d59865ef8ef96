"""A command without `draft_sample_method` draws its drafts, for every kind of request."""

import pytest

from tests.support import probes, shapes, steering
from tests.support.engine import Engine, speculating, with_graphs
from tests.support.host import IS_V1, extended_on_v2, on_v1, on_v2

TRIALS = 24 if IS_V1 else 8
SEEDS = [{"seed": seed} for seed in range(3)]


def first_draft_rate(engine, params):
    def counts():
        drafts = engine.metric("spec_decode_num_drafts")
        return drafts, engine.metric("spec_decode_num_accepted_tokens_per_pos")[0]

    before = counts()
    engine.generate(["abc"] * len(params), params, ignore_eos=True)
    drafts, accepted = (now - then for now, then in zip(counts(), before, strict=True))
    return accepted / drafts


@pytest.mark.parametrize(
    "graphs",
    [
        pytest.param({}, id="eager"),
        pytest.param(
            with_graphs("FULL_DECODE_ONLY", [96]), id="graphs", marks=pytest.mark.extended
        ),
    ],
)
def test_every_kind_of_request_gains_and_seeded_ones_keep_their_text(graphs):
    with Engine(**speculating("eagle3", draft_sample_method="greedy")) as engine:
        assert "drafts: eagle3, argmax\n" in engine.log
        assert "draft-logit cache" not in engine.log
        texts = engine.tokens(["abc"] * 3, SEEDS)
    with Engine(**speculating("eagle3"), **graphs, before=probes.with_draft_slots(4)) as engine:
        assert "drafts: eagle3, sampled, as this engine is offline" in engine.log
        assert engine.tokens(["abc"] * 6, [*SEEDS, {}, {"top_p": 0.5}, {}])[:3] == texts
        engine.call(steering.force, [(3, False)])
        by_argmax = first_draft_rate(engine, [{}] * TRIALS)
        engine.call(steering.force, [(3, True)])
        engine.call(steering.wait_for_grammars)
        seeded = [{"seed": seed} for seed in range(TRIALS)]
        # Most of the first kind find the cache full.
        for params in ([{}] * TRIALS, seeded, [{"regex": "[a-z]+"}] * TRIALS):
            assert first_draft_rate(engine, params) > by_argmax + 0.1, params[0]


@on_v1
@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "method", "args"),
    [
        ("deepseek", "mtp", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("deepseek", "dflash", {}),
        ("qwen3_5", "mtp", {}),
    ],
)
def test_the_families_gain_under_full_graphs(model, method, args):
    args = args | shapes.model_args(model) | with_graphs("FULL_DECODE_ONLY", [16])
    with Engine(**args, **shapes.drafting(method, sampled=False)) as engine:
        rates = []
        for sampled in (True, False):
            engine.call(steering.force, [(3, sampled)])
            rates.append(first_draft_rate(engine, [{"top_k": 8}] * 16))
        assert rates[0] > rates[1] + 0.05
        expected = shapes.without_speculation(model)[1]
        engine.call(steering.force, [(3, True)])
        shapes.assert_same(shapes.seeded(shapes.InProcess(engine)), expected, model)


def with_free_memory(size):
    def install():
        from ascend_spec.hosts.worker import device

        device.free_memory = lambda: size

    return install


@extended_on_v2
@pytest.mark.parametrize(
    ("free", "said"), [(0, "argmax because of too little free"), (300_000, "cache takes 0.0 MiB (")]
)
def test_little_memory_stops_no_server(oracle, free, said):
    with Engine(**speculating("eagle3"), before=with_free_memory(free)) as engine:
        assert said in engine.log
        params = [{"temperature": 0}, *[{}] * 15]
        assert engine.tokens(["abc"] * 16, params)[0] == oracle.greedy("abc")
        (slots,) = engine.on_workers(
            lambda worker: (
                getattr(probes.verifier_of(worker).draft_sampler, "cache", None)
                and len(probes.verifier_of(worker).draft_sampler.cache.logits)
            )
        )
        assert 1 < slots < 16 if free else slots is None


@pytest.mark.extended
@on_v2
def test_the_summary_says_why_drafts_stay_argmax():
    with Engine(**speculating("eagle3", use_local_argmax_reduction=True)) as engine:
        assert "argmax because of use_local_argmax_reduction" in engine.log


@on_v1
def test_a_useless_drafter_gets_one_warning():
    with Engine(**speculating("eagle3"), options={"lookup_drafts": 0}) as engine:
        engine.on_workers(probes.randomise_the_drafter)
        engine.generate(["abc", "dd"] * 16, temperature=0, max_tokens=48, ignore_eos=True)
        assert engine.log.count("almost no draft is accepted") == 1
