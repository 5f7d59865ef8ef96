"""NaN ends the request that has it, with no made-up token, and no other."""

import pytest
import torch

from ascend_spec.hosts.releases import Releases
from tests.checkpoints import POISON, checkpoint
from tests.engine.test_clusters import connector
from tests.support import probes
from tests.support.engine import Engine, EngineError, sampling_params, speculating
from tests.support.host import IS_V1, extended_on_v2, on_v2, only_with
from tests.support.traffic import run

SETUPS = {
    "ngram": lambda: speculating("ngram"),
    "draft_model": lambda: speculating("draft_model", draft_sample_method="probabilistic"),
    "eagle3": lambda: speculating("eagle3"),
    "no speculation": lambda: {"options": {"verification": "coupled"}},
    "the host's sampler": lambda: {
        **speculating("eagle3"),
        "additional_config": {"rejection_sampler_config": {"enable_entropy_verify": True}},
    },
}


@pytest.fixture(scope="module", params=list(SETUPS)[0 if IS_V1 else 2 :])
def engine(request):
    with Engine(**{**SETUPS[request.param](), "model": checkpoint("poisoned")}) as engine:
        yield engine


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("prompt", "params", "text"),
    [
        (f"ab{POISON}c", {}, ""),
        ("abc", {"allowed_token_ids": [ord(POISON)]}, POISON),
        ("abc", {"regex": f"njdlm{POISON}[a-p]{{20}}"}, f"njdlm{POISON}"),
    ],
    ids=["in the prompt", "second token", "under a grammar"],
)
def test_the_middle_request_fails_alone(engine, oracle, temperature, prompt, params, text):
    before = engine.log.count("logits held NaN")
    requests = [{}, {**params, "temperature": temperature}, {}]
    first, middle, last = engine.generate(
        ["abc", prompt, "dd"], requests, temperature=0, max_tokens=8
    )
    assert middle.finish_reason == "error"
    # A step fails whole, so the text may stop short of the token that brings the NaN.
    assert text.startswith(middle.text)
    assert "NaN" in middle.stop_reason
    assert engine.log.count("logits held NaN") == before + 1
    assert [first.token_ids, last.token_ids] == [oracle.greedy("abc", 8), oracle.greedy("dd", 8)]


def test_on_nan_raise_stops_the_engine():
    args = {**speculating("ngram"), "model": checkpoint("poisoned")}
    with Engine(**args, options={"on_nan": "raise"}) as engine:
        assert engine.generate(["abc"], regex="[ab]{5}")[0].finish_reason == "stop"
        with pytest.raises(EngineError, match=r"FloatingPointError: .*request \S+ failed.*NaN"):
            engine.generate([POISON])


def test_a_passing_nan_poisons_no_later_request(oracle):
    prompt = "ponm" * 70  # The prefix cache holds its start, although a drafter costs it a block.

    def tokens_and_cache_hit(llm):
        (result,) = llm.generate(prompt, sampling_params(temperature=0), use_tqdm=False)
        return list(result.outputs[0].token_ids), result.num_cached_tokens

    with Engine(**speculating("eagle3"), enable_prefix_caching=True, max_model_len=512) as engine:
        (healthy,) = engine.on_workers(probes.set_embedding, ord("p"), float("nan"))
        assert engine.generate([prompt])[0].finish_reason == "error"
        assert engine.on_workers(probes.cache_holds_nan) == [True], "there is nothing to wipe"
        engine.on_workers(probes.set_embedding, ord("p"), healthy)
        assert engine.call(tokens_and_cache_hit) == (oracle.greedy(prompt), 0)
        assert engine.on_workers(probes.cache_holds_nan) == [False]
        assert engine.call(tokens_and_cache_hit)[1], "this prompt would never have hit the cache"


STEM = "ponm" * 70
ONLY_POISON = {"allowed_token_ids": [ord(POISON)]}
# Each has the prompt, its fields, and the steps of a cache reset and of an abort.
ENDINGS = {
    "aborted in its prefill": (POISON + STEM, {}, [], {2: 0}),
    "preempted in its prefill": (POISON + STEM, {}, [2], {2: 0}),
    "aborted with a step under way": ("abc", ONLY_POISON, [], {1: 0}),
    "stopped at that token": ("abc", ONLY_POISON | {"max_tokens": 1}, [], {}),
    "stopped by that token": ("abc", ONLY_POISON | {"stop_token_ids": [ord(POISON)]}, [], {}),
}


@pytest.fixture(scope="module", params=[True, pytest.param(False, marks=pytest.mark.extended)])
def crowded(request):
    """Its blocks are soon used again."""
    args = {"max_model_len": 512, "max_num_batched_tokens": 96, "num_gpu_blocks_override": 6}
    args |= {"enable_prefix_caching": True, "async_scheduling": request.param}
    with Engine(**speculating("mtp"), **args) as engine:
        yield engine


def assert_no_nan_is_left(engine, oracle):
    assert engine.tokens([STEM], temperature=0, max_tokens=6) == [oracle.greedy(STEM, 6)]
    assert engine.on_workers(probes.cache_holds_nan) == [False]


@extended_on_v2
@pytest.mark.parametrize("ending", ENDINGS)
def test_nan_does_not_outlive_its_request(crowded, oracle, ending):
    prompt, fields, resets, aborts = ENDINGS[ending]
    crowded.on_workers(probes.set_embedding, ord(POISON), float("nan"))
    crowded.call(run, [(prompt, fields)], [0], resets, aborts)
    assert crowded.on_workers(probes.cache_holds_nan) == [True] or resets, "nothing to wipe"
    assert_no_nan_is_left(crowded, oracle)


@extended_on_v2
def test_the_prefix_of_an_aborted_request_with_nan_is_not_served(crowded, oracle):
    assert crowded.call(lambda llm: llm.reset_prefix_cache())
    (healthy,) = crowded.on_workers(probes.set_embedding, ord("p"), float("nan"))
    assert crowded.call(run, [((STEM * 2)[:500], {})], [0], (), {3: 0}) == [None]
    crowded.on_workers(probes.set_embedding, ord("p"), healthy)
    assert_no_nan_is_left(crowded, oracle)


@extended_on_v2
def test_nan_in_the_drafters_cache_alone_does_not_outlive_its_request(crowded, oracle):
    crowded.on_workers(probes.scale_the_drafters_norms, float("nan"))
    assert crowded.tokens([STEM], temperature=0, max_tokens=4) == [oracle.greedy(STEM, 4)]
    assert crowded.on_workers(probes.cache_holds_nan) == [True], "nothing to wipe"
    crowded.on_workers(probes.scale_the_drafters_norms, 1.0)
    assert_no_nan_is_left(crowded, oracle)


@only_with(Releases(23, 23))  # With a connector, later hosts refuse a reset during a step.
@pytest.mark.extended
def test_with_a_connector_a_preempted_requests_block_is_zeroed_for_its_next_owner(oracle, tmp_path):
    args = speculating("eagle3") | connector(tmp_path, "kv_both") | {"num_gpu_blocks_override": 3}
    with Engine(**args | {"model": checkpoint("poisoned")}, async_scheduling=True) as engine:
        requests = [(POISON + STEM[:200], {}), ("abc", {"temperature": 0})]
        _, healthy = engine.call(run, requests, [0, 1], [1], {1: 0})
        assert healthy.tokens == oracle.greedy("abc")


@pytest.mark.extended
def test_a_connector_can_save_a_preempted_requests_blocks_before_they_are_zeroed(tmp_path):
    def look_when_it_saves(worker):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        def look(_):
            for block in worker.spec_state.step_config.blocks_to_wipe:
                worker.has_kv.append(bool(saver._caches[0][block].any()))

        saver, worker.has_kv = get_kv_transfer_group(), []
        probes.before(saver, "handle_preemptions", lambda step: worker.has_kv or look(step))

    args = speculating("eagle3") | connector(tmp_path, "kv_both") | {"num_gpu_blocks_override": 3}
    with Engine(**args, async_scheduling=False) as engine:
        engine.on_workers(look_when_it_saves)
        # The first outgrows its block, and takes the second's.
        engine.generate([STEM[:120], "abc"], max_tokens=24, ignore_eos=True)
        (has_kv,) = engine.on_workers(probes.recorded, "has_kv")
        assert set(has_kv) == {True}


def as_on_a_310p():
    import torch_npu

    torch_npu.npu.utils.is_support_inf_nan = lambda: False


@pytest.mark.extended
@pytest.mark.parametrize("has_nan", [True, False])
def test_a_device_without_nan_wipes_nothing(has_nan):
    """A 310P keeps its cache in a format that a wipe would have to convert."""

    def count_wipes(worker):
        worker.wipes = []
        probes.before(worker.spec_state, "wipe_blocks", lambda *_: worker.wipes.append(1))

    args = speculating("eagle3") | {"num_gpu_blocks_override": 3, "async_scheduling": True}
    with Engine(**args, before=None if has_nan else as_on_a_310p) as engine:
        engine.on_workers(count_wipes)
        engine.call(run, [(STEM[:200], {}), ("abc", {})], [0, 1], [1], {1: 0})
        assert bool(*engine.on_workers(probes.recorded, "wipes")) == has_nan


def counted(llm):
    from prometheus_client import REGISTRY

    return REGISTRY.get_sample_value("ascend_spec:nan_drafts_total")


@only_with(Releases(23, 29))
@pytest.mark.extended
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_drafter_is_watched_under_enable_reduce_sample(oracle, method):
    with Engine(**speculating(method), additional_config={"enable_reduce_sample": True}) as engine:
        engine.on_workers(probes.break_the_drafter)
        assert engine.tokens(["abc"], temperature=0, max_tokens=6) == [oracle.greedy("abc", 6)]
        assert engine.call(counted) >= 4


@pytest.mark.parametrize("drafts", ["greedy", "probabilistic"])
def test_nan_in_the_drafter_is_counted_and_harms_nothing(oracle, drafts):
    with Engine(**speculating("draft_model", draft_sample_method=drafts)) as engine:
        engine.generate(["abc"], max_tokens=6)
        assert engine.call(counted) == 0
        engine.on_workers(probes.break_the_drafter)
        params = [{"temperature": 0}, {"top_k": 1}]
        assert engine.tokens(["abc"] * 2, params, max_tokens=6) == [oracle.greedy("abc", 6)] * 2
        assert 10 <= engine.call(counted) <= 12
        assert engine.log.count("drafts held NaN") == 1


@on_v2
@pytest.mark.extended
def test_the_wipe_spares_the_constant_scales_of_an_mxfp_cache():
    def add_a_layer(worker):
        """Only an Ascend 950 runs such a layer, so the host binds one that no pass uses."""
        import torch
        from vllm_ascend.attention.mxfp_v_scale import MXFPVScale

        worker.layer = layer = torch.nn.Module()
        layer.v_cache_scale = torch.full((32,), 127, dtype=torch.uint8)
        shape = (worker.model_runner.kv_cache_config.num_blocks, 1, 2, 1, 16, 2)
        MXFPVScale.bind(layer, tuple(torch.ones(shape, dtype=torch.uint8) for _ in range(4)))
        worker.vllm_config.compilation_config.static_forward_context["mxfp"] = layer

    with Engine(**speculating("eagle3") | {"model": checkpoint("poisoned")}) as engine:
        engine.on_workers(add_a_layer)
        for prompt in (POISON, "abc"):
            engine.generate([prompt], temperature=0, max_tokens=8)
        (least,) = engine.on_workers(lambda w: [int(part.min()) for part in w.layer.kv_cache])
    assert least == [0, 0, 0, 127]


@pytest.mark.extended
def test_nan_that_a_connector_brings_does_not_outlive_a_request_that_never_ran(oracle, tmp_path):
    """A layerwise connector sends KV before the prefill's logits show NaN."""

    def write_nan(worker, file):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        caches = get_kv_transfer_group()._caches
        torch.save([torch.full_like(cache[:1], torch.nan) for cache in caches], file)

    args = speculating("eagle3") | connector(tmp_path, "kv_both") | {"num_gpu_blocks_override": 3}
    with Engine(**args, async_scheduling=False) as engine:
        engine.on_workers(write_nan, tmp_path / "sent")
        receiving = STEM[:100], {"extra_args": {"kv_transfer_params": {"file": "sent"}}}
        engine.call(run, [receiving], [0], (), {1: 0})
        assert engine.on_workers(probes.cache_holds_nan) == [True], "nothing to wipe"
        assert engine.tokens(["abc"], temperature=0) == [oracle.greedy("abc")]
        assert engine.on_workers(probes.cache_holds_nan) == [False]


def as_with_an_untried_family():
    from ascend_spec.hosts.planning import features

    features._FAMILIES["llama"] = features._FAMILIES["qwen"] = "Some family's layers"


@pytest.mark.extended
def test_a_cache_that_no_test_has_met_is_not_written_to():
    args = speculating("eagle3") | {"model": checkpoint("poisoned"), "num_gpu_blocks_override": 8}
    with Engine(**args, before=as_with_an_untried_family) as engine:
        assert "NaN can outlive its request in: the blocks of Some family's layers" in engine.log
        assert engine.generate([POISON])[0].finish_reason == "error"
        assert engine.generate(["abc"])[0].finish_reason != "error"
        assert engine.on_workers(probes.cache_holds_nan) == [True]
