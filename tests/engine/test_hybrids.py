"""A hybrid model's replies are right under any mix of draft lengths, whatever shortened a draft."""

import pytest

from ascend_spec.hosts import traits
from ascend_spec.hosts.releases import Releases
from tests.long_runs import mixed_requests
from tests.support import shapes, steering
from tests.support.engine import Engine, speculating, with_graphs, without_patch
from tests.support.features import runs
from tests.support.host import IS_V1, extended_on_v2, is_patched, on_v1, only_with
from tests.support.traffic import run

EXTENDED = pytest.mark.extended
CONTEXT = 416
HYBRID = shapes.model_args("qwen3_5") | {"max_model_len": CONTEXT, "enable_prefix_caching": False}
GREEDY = {"temperature": 0, "max_tokens": 20 if IS_V1 else 10, "logprobs": 0, "ignore_eos": True}
PLAIN = [("abc", GREEDY), ("dd", GREEDY)]
# Each is a list of requests, and the steps at which they arrive.
TRAFFIC = {
    "grammar": ([("p", GREEDY | {"regex": "([a-p]{3}X){9}", "ignore_eos": False}), *PLAIN], None),
    "limit": ([(("ponm" * 104)[: CONTEXT - 9], GREEDY), *PLAIN], [0, 3, 3]),
    "plain": (
        [(prompt, GREEDY | n) for prompt, n in zip(shapes.PROMPTS, shapes.LENGTHS, strict=True)],
        None,
    ),
    # With K=2, two prompts end in as many tokens as a step with drafts has. The last is padded so.
    "chunk": ([(("ponm" * 25)[:99], GREEDY), ("abc", GREEDY), ("p", GREEDY)], [0, 30, 32]),
    "arrivals": ([*PLAIN, ("p", GREEDY | {"max_tokens": 3}), ("jbob", GREEDY)], [1, 2, 0, 4]),
}


@pytest.fixture(scope="module")
def reference():
    with Engine(**HYBRID) as engine:
        yield engine


def mtp(drafts=2, **args):
    return HYBRID | shapes.drafting("mtp", drafts, sampled=False) | args


def wrong_replies(engine, reference, traffic):
    requests, arrivals = TRAFFIC[traffic]
    replies = zip(requests, engine.call(run, requests, arrivals), strict=True)
    return [request for request, reply in replies if [reply] != reference.call(run, [request])]


def started(args, **more):
    engine = Engine(**args, **more)
    engine.call(steering.wait_for_grammars)
    return engine


@extended_on_v2
@pytest.mark.parametrize("asynchronous", [False, pytest.param(True, marks=EXTENDED)])
def test_a_short_draft_harms_no_request(reference, asynchronous):
    with started(mtp(async_scheduling=asynchronous)) as engine:
        assert [name for name in TRAFFIC if wrong_replies(engine, reference, name)] == []
        assert engine.acceptance()[1] > 0.1


GRAPHS = with_graphs("FULL_DECODE_ONLY", [4, 8, 16])
SCHEDULE = {"options": {"draft_len_schedule": {"1": 3, "2": 1, "3": 2}}}
BY_BATCH = {"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 3, 2), (4, 4, 1)]}
NGRAM = {"speculative_config": speculating("ngram")["speculative_config"]}
NGRAM["async_scheduling"] = not IS_V1


@EXTENDED
@pytest.mark.parametrize(
    "args",
    [
        pytest.param(NGRAM, id="ngram"),
        pytest.param(SCHEDULE, id="schedule"),
        pytest.param(SCHEDULE | GRAPHS, id="schedule, graphs"),
        pytest.param(GRAPHS | {"async_scheduling": False}, id="graphs"),
        pytest.param(
            shapes.drafting("mtp", sampled=False, **BY_BATCH),
            id="the host's length by batch size",
            marks=only_with(traits.HAS_LENGTH_BY_BATCH_SIZE),
        ),
    ],
)
def test_whatever_shortens_it(reference, args):
    with started(mtp(3) | args) as engine:
        assert [name for name in TRAFFIC if wrong_replies(engine, reference, name)] == []
        assert engine.metric("spec_decode_num_accepted_tokens") > 0


@EXTENDED
@runs("prefix caching on a hybrid")
def test_a_hit_in_the_prefix_cache(reference):
    def cached_tokens(llm):
        return llm.generate(requests[0][0], use_tqdm=False)[0].num_cached_tokens

    requests = [(("ponm" * 104)[:length], GREEDY) for length in (390, 380, 250)]
    with Engine(**mtp(enable_prefix_caching=True, max_num_batched_tokens=140)) as engine:
        expected = reference.call(run, requests)
        assert [engine.call(run, requests) for _ in range(2)] == [expected] * 2
        assert engine.call(cached_tokens) >= 128


@EXTENDED
@pytest.mark.parametrize("env", [{}, {"ASCEND_SPEC": "0"}], ids=["plugin", "stock"])
def test_a_hit_on_a_block_that_took_two_chunks(reference, env):
    """A prompt's first chunk is what a neighbour leaves of a step. Its next turn hits it."""
    neighbour, prompt = (("ponm" * 104)[:length] for length in (99, 245))
    with Engine(**mtp(enable_prefix_caching=True, max_num_batched_tokens=140), env=env) as engine:
        _, reply = engine.call(run, [(neighbour[::-1], GREEDY), (prompt, GREEDY)])
        next_turn = [(prompt + reply.text[:13], GREEDY)]
        found, right = (each.call(run, next_turn)[0].logprobs for each in (engine, reference))
    # The small model forgets a wrong state quickly, so the usual tolerance would hide it.
    is_right = found.values == pytest.approx(right.values, abs=2e-5)
    assert is_right != bool(env and is_patched("hybrid_cached_state"))


@on_v1
@EXTENDED
@pytest.mark.parametrize(("traffic", "asynchronous"), [("grammar", False), ("limit", True)])
def test_the_stock_host_gives_the_neighbours_wrong_tokens(reference, traffic, asynchronous):
    if traffic == "limit" and not Releases(23, 26).holds():
        pytest.skip("this release stops the whole batch's drafting instead")
    with started(mtp(async_scheduling=asynchronous), env={"ASCEND_SPEC": "0"}) as engine:
        assert any(request in PLAIN for request in wrong_replies(engine, reference, traffic))


@EXTENDED
@pytest.mark.parametrize(
    ("patch", "traffic", "args"),
    [
        ("hybrid_state_table", "grammar", {"async_scheduling": False}),
        ("hybrid_rewind", "grammar", {"async_scheduling": False}),
        ("hybrid_prompt_rows", "chunk", with_graphs("FULL_DECODE_ONLY", [3, 6])),
        ("hybrid_first_token", "chunk", {}),
        ("hybrid_accepted_counts", "arrivals", {"async_scheduling": True}),
    ],
)
def test_each_patch_is_needed(reference, patch, traffic, args):
    if not is_patched(patch):
        pytest.skip("this release lacks the fault")
    with started(mtp(**args), before=without_patch(patch)) as engine:
        assert wrong_replies(engine, reference, traffic)


@EXTENDED
def test_mixed_requests_through_a_server(tmp_path):
    seen = mixed_requests.compare(tmp_path, 200 if IS_V1 else 60)
    assert min(seen[name] for name in ("length", "stop", "grammar", "accepted drafts")) > 0
