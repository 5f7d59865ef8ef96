"""The host's own KV pool, over the emulator's store."""

import json
from collections import deque
from types import SimpleNamespace

import pytest

from ascend_spec.hosts import traits
from ascend_spec.hosts.planning.connectors import unguarded_connectors
from tests.checkpoints import POISON
from tests.engine.test_clusters import RECOMPUTE, cluster
from tests.engine.test_connectors import connected
from tests.engine.test_model_families import EP2
from tests.support import probes, shapes
from tests.support.engine import Engine, sampling_params, speculating, without_patch
from tests.support.features import runs
from tests.support.host import IS_V1, extended_on_v2, oldest_and_newest, on_v1, on_v2, only_with
from tests.support.proxy import proxy
from tests.support.server import free_port
from tests.support.shapes import OverHttp, drafting, model_args
from tests.support.traffic import run

LAYERWISE = {"backend": "memcache", "use_layerwise": True}
SESSIONS = {"use_layerwise": True}
SHARED = {"backend": "memcache", "store_tp_size": 1, "cache_prefix": "tiny"}
EXTENDED = pytest.mark.extended
on_the_oldest = [on_v1, oldest_and_newest]
with_sessions = only_with(traits.HAS_MOONCAKE_SESSIONS)
PROMPT = "ponm" * 100  # Three whole blocks. The host drops a hit's last for the drafter's sake.


def variables(folder):
    (folder / "store").mkdir()
    config = {"metadata_server": "P2PHANDSHAKE", "master_server_address": str(folder / "store")}
    (folder / "mooncake.json").write_text(json.dumps(config))
    (folder / "store/memcache.conf").write_text("ock.mmc.local_service.dram.size = 0GB")
    return {
        "MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json"),
        "MMC_LOCAL_CONFIG_PATH": str(folder / "store/memcache.conf"),
        "PYTHONHASHSEED": "0",
    }


def pool(role, **settings):
    settings |= {"lookup_rpc_port": str(free_port())}
    return {
        "kv_connector": "AscendStoreConnector",
        "kv_role": role,
        "kv_connector_extra_config": settings,
    }


def pooled(folder, settings, env=None, **args):
    args = (
        speculating("mtp") | {"enable_prefix_caching": False, "max_num_batched_tokens": 256} | args
    )
    args |= {"kv_transfer_config": pool("kv_both", **settings), "max_model_len": 512}
    return Engine(**args, env=variables(folder) | (env or {}))


def reply_and_hit(llm, prompt):
    """Returns the reply, and how many of the prompt's tokens it did not compute."""
    llm.generate("abc", sampling_params(max_tokens=3), use_tqdm=False)  # Lets the saves end.
    pool = llm.llm_engine.engine_core.engine_core.scheduler.connector.connector_scheduler
    getattr(pool, "_lw_block_hit_cache", {}).clear()  # 0.30 remembers a miss for 30 seconds.
    params = sampling_params(temperature=0, max_tokens=24, ignore_eos=True)
    (result,) = llm.generate(prompt, params, use_tqdm=False)
    return list(result.outputs[0].token_ids), result.num_cached_tokens


def reply_and_acceptance(engine, prompt):
    """Leaves the few drafts of the request that lets the saves end in both of two counts."""
    before = engine.metric("spec_decode_num_accepted_tokens")
    tokens, hit = engine.call(reply_and_hit, prompt)
    return tokens, hit, engine.metric("spec_decode_num_accepted_tokens") - before


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({}, id="Mooncake"),
        pytest.param({"backend": "memcache", "load_async": True}, id="MemCache", marks=EXTENDED),
        pytest.param(LAYERWISE, id="layerwise", marks=EXTENDED),
        pytest.param(SESSIONS, id="Mooncake, layerwise", marks=[EXTENDED, with_sessions]),
    ],
)
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    with pooled(folder, request.param, num_gpu_blocks_override=9) as engine:
        yield engine


@extended_on_v2
@runs("the connector AscendStoreConnector")
def test_a_passing_nan_does_not_reach_the_pool_and_a_hit_keeps_the_acceptance(engine, oracle):
    (healthy,) = engine.on_workers(probes.set_embedding, ord("p"), float("nan"))
    assert engine.generate([PROMPT])[0].finish_reason == "error"
    engine.on_workers(probes.set_embedding, ord("p"), healthy)
    tokens, hit, accepted = reply_and_acceptance(engine, PROMPT)
    assert (tokens, hit) == (oracle.greedy(PROMPT, 24), 0)
    assert accepted > 8
    again, hit, accepted_again = reply_and_acceptance(engine, PROMPT)
    assert (again, accepted_again) == (tokens, accepted)
    assert hit >= 256


@EXTENDED
def test_nan_in_the_drafter_alone_does_not_reach_it_either(engine):
    prompt = "mnop" * 100
    engine.on_workers(probes.scale_the_drafters_norms, float("nan"))
    assert engine.generate([prompt], max_tokens=2, ignore_eos=True)[0].finish_reason == "length"
    engine.on_workers(probes.scale_the_drafters_norms, 1.0)
    _, hit, accepted = reply_and_acceptance(engine, prompt)
    assert hit == 0
    assert accepted > 8


@EXTENDED
def test_a_prompt_whose_first_chunk_was_beside_nan_goes_on(engine, oracle):
    """That chunk is not saved, so the later ones must not count on the pool for it."""
    (healthy,) = engine.on_workers(probes.set_embedding, ord(POISON), float("nan"))
    greedy, prompt = {"temperature": 0, "max_tokens": 12}, "opnm" * 100
    _, reply = engine.call(run, [(POISON + "abc", greedy), (prompt, greedy)])
    engine.on_workers(probes.set_embedding, ord(POISON), healthy)
    assert reply.tokens == oracle.greedy(prompt, 12)


@EXTENDED
def test_wipes_beside_loads_erase_none_of_them(engine, oracle):
    """Requests with NaN and aborts keep the few blocks of the cache changing hands."""
    prompts = ["nmpo" * 70, "ompn" * 70]
    for prompt in prompts:
        engine.call(reply_and_hit, prompt)
    (healthy,) = engine.on_workers(probes.set_embedding, ord(POISON), float("nan"))
    greedy = {"temperature": 0, "max_tokens": 12}
    failing = POISON + PROMPT[:300], greedy
    requests = [failing, (prompts[0], greedy), failing, (prompts[1], greedy)] * 2
    before = engine.metric("external_prefix_cache_hits")
    replies = engine.call(run, requests, range(8), (), {3: 2, 7: 6})
    engine.on_workers(probes.set_embedding, ord(POISON), healthy)
    assert [reply.tokens for reply in replies[1::2]] == [oracle.greedy(p, 12) for p in prompts] * 2
    assert engine.metric("external_prefix_cache_hits") > before


@EXTENDED
def test_the_stock_host_keeps_that_nan_for_good(tmp_path, oracle):
    with pooled(tmp_path, {}, {"ASCEND_SPEC": "0"}, num_gpu_blocks_override=64) as engine:
        (healthy,) = engine.on_workers(probes.set_embedding, ord("p"), float("nan"))
        engine.generate([PROMPT], max_tokens=1)
        engine.on_workers(probes.set_embedding, ord("p"), healthy)
        tokens, hit = engine.call(reply_and_hit, PROMPT)
    assert hit >= 256
    assert tokens != oracle.greedy(PROMPT, 24)


def after_a_passing_nan(engine, prompt, aborts):
    """Returns the replies and hits of two requests for a prompt that has met NaN once."""
    (healthy,) = filter(None, engine.on_workers(probes.set_embedding, ord("p"), float("nan")))
    engine.call(run, [(prompt, {"max_tokens": 1})], [0], (), aborts)
    engine.on_workers(probes.set_embedding, ord("p"), healthy)
    engine.generate(["abc"], max_tokens=3)  # Lets the saves end.
    engine.call(lambda llm: llm.reset_prefix_cache())
    first = engine.call(reply_and_hit, prompt)
    engine.call(lambda llm: llm.reset_prefix_cache())
    return first, engine.call(reply_and_hit, prompt)


def deepseek():
    return model_args("deepseek") | drafting("mtp")


def staged():
    return deepseek() | {"pipeline_parallel_size": 2}


def forget_the_step_before():
    """As when a request has waited for its turn, between its NaN and its abort."""
    from ascend_spec.hosts.worker import reports

    reports.deque = lambda maxlen: deque(maxlen=1)


def hybrid():
    args = {"enable_prefix_caching": True, "prefix_match_unit": 16, "async_scheduling": False}
    args |= {"before": forget_the_step_before}
    args |= {"speculative_config": None, "options": {"verification": "coupled"}}
    return model_args("qwen3_5") | args | {"max_num_batched_tokens": 256}


def plain():
    return {"speculative_config": None, "options": {"verification": "coupled"}}


def split_stages():
    return staged() | plain() | EP2


def apart(name, release, patch, settings, args, prompt=PROMPT, aborts=None):
    return pytest.param(patch, settings, args, prompt, aborts or {}, id=name, marks=release)


@EXTENDED
@pytest.mark.parametrize(
    ("patch", "settings", "args", "prompt", "aborts"),
    [
        apart("layerwise", pytest.mark.by_release, "nan_in_layerwise_pool", LAYERWISE, dict),
        apart("Mooncake, layerwise", with_sessions, "nan_in_layerwise_pool", SESSIONS, dict),
        apart("store_tp_size", on_v2, "nan_in_kv_pool", SHARED, deepseek),
        apart("pipeline", on_v2, "nan_in_a_stage_v2", LAYERWISE, staged),
        apart("hybrid", on_v2, "nan_in_last_state", {}, hybrid, PROMPT[:176], {2: 0}),
        apart("no speculation", on_v1, "nan_in_a_stage_v1", {}, plain),
        apart("pipeline, FlashComm1", on_the_oldest, "nan_in_a_stage_v1", {}, split_stages),
    ],
)
def test_saves_apart_from_the_logits(tmp_path_factory, patch, settings, args, prompt, aborts):
    with pooled(tmp_path_factory.mktemp("pool"), settings, **args()) as engine:
        (tokens, hit), (again, hit_again) = after_a_passing_nan(engine, prompt + "a", aborts)
        assert (len(tokens), hit, again) == (24, 0, tokens)
        assert hit_again > 0
        assert "NaN can outlive" not in engine.log
    args = args()
    steps = args.pop("before", dict), without_patch(patch)
    args["before"] = lambda: [step() for step in steps]
    with pooled(tmp_path_factory.mktemp("pool"), settings, **args) as engine:
        assert after_a_passing_nan(engine, prompt + "a", aborts)[1][0] != tokens


@EXTENDED
@oldest_and_newest
@runs("the connector MultiConnector")
def test_a_pool_beside_a_transfer_from_prefill_to_decode(tmp_path, monkeypatch):
    for name, value in variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    nodes = connected("MooncakeConnectorV1" if IS_V1 else "MooncakeConnectorV2", ({}, RECOMPUTE))
    for node in nodes:
        direct = node["kv_transfer_config"]
        both = {"connectors": [direct, pool(direct["kv_role"])]}
        node["kv_transfer_config"] = {
            "kv_connector": "MultiConnector",
            "kv_role": direct["kv_role"],
        }
        node["kv_transfer_config"] |= {"kv_connector_extra_config": both}
    nodes = [node | {"enable_prefix_caching": False, "max_model_len": 512} for node in nodes]
    speculation = drafting("mtp")
    with (
        cluster(tmp_path, nodes, "coupled", speculation) as (prefill, decode),
        proxy(prefill.url, decode.url) as url,
    ):
        deployment = OverHttp([url], [decode])
        shapes.assert_promises(deployment, "deepseek", "coupled", tolerance=shapes.MLA_PREFILL)
        first, second = (deployment.complete([PROMPT], [{}], temperature=0) for _ in range(2))
        shapes.assert_same(second, first, "deepseek", shapes.MLA_PREFILL)
        assert prefill.metric("vllm:external_prefix_cache_hits_total") >= 256
        assert "nan_in_kv_pool" in prefill.log_file.read_text()


def test_each_pool_that_is_not_guarded_is_named():
    def multi(*inner):
        return {
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": inner},
        }

    other = pool("kv_both", use_layerwise=True, backend="yuanrong")
    pools = multi(multi(other), pool("kv_both", **LAYERWISE), {"kv_connector": "A"})
    config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(**pools),
        model_config=SimpleNamespace(runner_type="generate"),
    )
    named = ["the connector A", "the KV pool with use_layerwise on yuanrong"]
    assert unguarded_connectors(config) == named
