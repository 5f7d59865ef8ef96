"""A drafter attends to its own request's KV alone, and to no rejected token where it can know."""

import inspect
from itertools import takewhile
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ascend_spec.hosts.releases import Releases
from tests.checkpoints import encode
from tests.support import probes
from tests.support.engine import Engine, speculating, with_graphs, without_patch
from tests.support.host import IS_V1, on_v1, on_v2, only_with
from tests.support.shapes import drafting, model_args
from tests.support.steering import scheduler_of

PROMPT, LENGTH, K = encode("hello, world"), 40 if IS_V1 else 24, 4
# A bias that the drafter knows nothing of gets many drafts rejected.
GREEDY = {"temperature": 0, "logit_bias": {ord("a"): 2.0, ord("b"): -2.0, ord("j"): -2.0}}
SEEDED = GREEDY | {"temperature": 1, "top_k": 1, "seed": 0}  # It draws the same tokens.
GRAPHS = with_graphs("FULL_DECODE_ONLY", [K + 1])
STOCK = {"env": {"ASCEND_SPEC": "0"}}


def dense(method, **args):
    return lambda: speculating(method, K, draft_sample_method="probabilistic") | args


def family(model, method, **args):
    return lambda: model_args(model) | drafting(method, K) | args


def extended(args, name, *marks):
    return pytest.param(args, id=name, marks=[pytest.mark.extended, *marks])


ENGINES = [
    pytest.param(dense("eagle3", **GRAPHS), id="eagle3, graphs"),
    pytest.param(dense("draft_model", async_scheduling=True), id="draft_model"),
    pytest.param(dense("mtp", async_scheduling=False), id="mtp, sync", marks=on_v1),
    extended(dense("eagle3"), "eagle3"),
    extended(dense("draft_model", async_scheduling=False), "draft_model, sync"),
    extended(family("deepseek", "mtp", **GRAPHS), "MLA, graphs"),
    extended(family("qwen3_5", "mtp", **GRAPHS), "hybrid, graphs"),
    extended(family("deepseek_v32", "mtp"), "sparse attention", on_v1),
]


def prefill_mla_in_fp32(worker):
    """The host would take bf16, whose rounding would hide a small fault of a decoding step."""
    from vllm_ascend.attention import mla_v1

    if worker.model_config.dtype == torch.float32:
        mla_v1.torch = SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})


def start(args):
    engine = Engine(**{"max_num_seqs": 2, "enable_prefix_caching": False} | args)
    engine.on_workers(probes.record_drafts)
    engine.on_workers(prefill_mla_in_fp32)
    return engine


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    with start(request.param()) as engine:
        yield engine


def fill_the_cache(worker, scale):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    for cache in tree_leaves([getattr(layer, "kv_cache", []) for layer in layers]):
        with torch.inference_mode():
            cache.copy_(scale * torch.randn(cache.shape[-1]))


def draw_the_same_seed(llm):
    """A top-k of 1 keeps a tie, as bf16 has many, and the request's seed then decides."""
    if seeds := getattr(scheduler_of(llm), "_seeds", None):  # The stock host has none.
        seeds._random.seed(0)


def drafts_for(engine, prompt, length, params, leftovers=0):
    """The tokens, and the drafts of every step."""
    engine.on_workers(fill_the_cache, leftovers)
    engine.call(draw_the_same_seed)
    engine.on_workers(lambda worker: worker.drafts.clear())
    (tokens,) = engine.tokens([{"prompt_token_ids": prompt}], max_tokens=length, **params)
    (steps,) = engine.on_workers(probes.recorded, "drafts")
    return tokens, [rows[0] for rows in steps]


def drafts_after_rejections(engine, params):
    """Those of one run, and those of a fresh prefill up to each of these points."""
    tokens, steps = drafts_for(engine, PROMPT, LENGTH, params, leftovers=5)
    made, fresh, done, rejected = [], [], 1, 0
    for drafts in steps:
        if done >= len(tokens) - K - 1:  # 0.35 does not draft for a request that must end.
            break
        if rejected:
            made.append(drafts)
            fresh.append(drafts_for(engine, PROMPT + tokens[: done - 1], 2, params)[1][0])
        pairs = zip(drafts, tokens[done:], strict=False)
        accepted = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        done, rejected = done + accepted + 1, K - accepted
    assert len(made) >= 4
    return made, fresh


def depends_on_leftovers(engine, params):
    clean, dirty = (drafts_for(engine, PROMPT, LENGTH, params, scale) for scale in (0, 5))
    assert clean[0] == dirty[0]
    return clean[1] != dirty[1]


def count_waits(worker):
    """Nothing waits on a CPU, so this counts the plugin's calls that would."""

    def note(tensor, *args, **kwargs):
        caller = inspect.currentframe().f_back.f_back.f_code
        # A step without tokens waits for the last drafter's NaN watch, and holds nothing up.
        is_idle = caller.co_name == "send_with_empty_step"
        worker.waits += "ascend_spec/hosts" in caller.co_filename and not is_idle

    if not hasattr(worker, "waits"):
        for name in ("cpu", "item", "tolist"):
            probes.before(torch.Tensor, name, note)
    worker.waits = 0


def test_no_draft_depends_on_what_was_left_in_the_cache_and_no_step_waits(engine):
    engine.on_workers(count_waits)
    assert not depends_on_leftovers(engine, GREEDY)
    assert not depends_on_leftovers(engine, SEEDED | {"seed": None})
    assert engine.on_workers(probes.recorded, "waits") == [0]


def test_drafts_equal_those_of_a_fresh_prefill(engine, request):
    needs_no_wait = IS_V1 and any(word in request.node.name for word in (", sync", "sparse"))
    engine.on_workers(count_waits)
    made, fresh = drafts_after_rejections(engine, GREEDY if needs_no_wait else SEEDED)
    assert made == fresh
    assert (engine.on_workers(probes.recorded, "waits") == [0]) == needs_no_wait


def share_no_angles():
    from vllm_ascend.attention import mla_v1

    angles_of = mla_v1.get_cos_and_sin_mla
    mla_v1.get_cos_and_sin_mla = lambda positions, use_cache=False: angles_of(positions)
    without_patch("draft_rope_by_pass")()


def first_block_of_the_drafter(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context
    caches = [layers[name].kv_cache for name in sorted(probes.drafter_of(worker).attn_layer_names)]
    return torch.cat([cache[1].flatten() for cache in tree_leaves(caches)]).tolist()


@on_v1
@pytest.mark.extended
@pytest.mark.parametrize(
    "model",
    # The earlier releases run a drafter with sparse attention without graphs.
    ["deepseek", pytest.param("deepseek_v32", marks=only_with(Releases(29)))],
)
@pytest.mark.by_release
def test_each_pass_of_an_mla_drafter_has_its_own_rotary_angles(model):
    def keys(**args):
        with start(family(model, "mtp", **args)()) as engine:
            drafts_for(engine, PROMPT, 8, SEEDED)
            return torch.tensor(engine.on_workers(first_block_of_the_drafter)[0])

    expected = keys(before=share_no_angles)
    gap = (keys(**GRAPHS) - expected).abs().max()
    stock_gap = (keys(**GRAPHS, before=without_patch("draft_rope_by_pass")) - expected).abs().max()
    assert gap < 1e-3 < 0.1 < stock_gap


def leave_inputs(worker, token_id):
    """No reply holds "Z", whose NaN then shows wherever it is attended to."""
    speculator = worker.model_runner.speculator
    if not hasattr(worker, "left_input"):
        embedding = next(m for n, m in speculator.model.named_modules() if "embed_tokens" in n)
        embedding.weight.data[ord("Z")] = torch.nan
        inputs = speculator.input_buffers.input_ids
        probes.before(speculator, "propose", lambda *_, **__: inputs.fill_(worker.left_input))
    worker.left_input = token_id


def depends_on_earlier_inputs(engine):
    runs = []
    for token_id in encode("Za"):
        engine.on_workers(leave_inputs, token_id)
        runs.append(drafts_for(engine, PROMPT, LENGTH, GREEDY))
    return runs[0] != runs[1]


@on_v2
def test_no_draft_depends_on_an_earlier_steps_inputs(engine):
    assert not depends_on_earlier_inputs(engine)


def draft_logits(engine, prompt, length, leftovers=0):
    engine.on_workers(lambda worker: worker.draft_logits.clear())
    drafts_for(engine, prompt, length, {"temperature": 0}, leftovers)
    return torch.tensor(engine.on_workers(probes.recorded, "draft_logits")[0])


def differ(first, second):
    """Logits show a fault whether or not it moves a draft, which depends on the training."""
    count = min(len(first), len(second))
    return not torch.allclose(first[:count], second[:count], atol=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=on_v1)])
def test_drafts_do_not_depend_on_where_chunks_end(stock):
    def after_the_prefill(**chunks):
        with start(speculating("eagle3", K) | (STOCK if stock else {}) | chunks) as engine:
            engine.on_workers(probes.record_draft_logits)
            return draft_logits(engine, encode("ponm" * 4 + "hello, world"), 2)[-2 * K : -K]

    assert differ(after_the_prefill(), after_the_prefill(long_prefill_token_threshold=2)) == stock


@pytest.mark.extended
@pytest.mark.parametrize("method", ["eagle3", "draft_model"])
def test_the_stock_host_still_attends_to_leftovers(method):
    with start(speculating(method, K) | STOCK) as engine:
        engine.on_workers(probes.record_draft_logits)
        assert differ(*(draft_logits(engine, PROMPT, LENGTH, scale) for scale in (0, 5)))
        if method == "eagle3" and not IS_V1:
            assert depends_on_earlier_inputs(engine)
