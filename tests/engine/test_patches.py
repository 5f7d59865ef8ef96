"""Each fault of a host, as a small input: patched here, and still there with the plugin off.

When a case no longer fails on the stock host, its patch can go. The patches of the drafter's cache,
the recompute scheduler, hybrids, reasoning, streaming and sleep are tested with those subjects.
"""

import json
import re
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ascend_spec.hosts import traits
from ascend_spec.hosts.releases import Releases
from tests.checkpoints import checkpoint, encode
from tests.support import probes, shapes, steering
from tests.support.engine import Engine, EngineError, speculating, thinking_between, with_graphs
from tests.support.host import IS_V1, is_patched, on_v1, on_v2, only_with
from tests.support.traffic import run

STOCK = {"ASCEND_SPEC": "0"}
GREEDY = {"temperature": 0, "max_tokens": 12}


def up_to(minor):
    return Releases(23, minor).holds()


def eagle3(**args):
    thinking = thinking_between("z", "X")
    return Engine(**speculating("eagle3"), async_scheduling=True, reasoning_config=thinking, **args)


@pytest.fixture(scope="module")
def engine():
    with eagle3() as engine:
        yield engine


def beside_a_witness(engine, oracle, prompt, **fields):
    witness, reply = engine.call(run, [("abc", GREEDY), (prompt, GREEDY | fields)])
    assert witness.tokens == oracle.greedy("abc", 12)
    return reply


def a_stop_token_past_int32(engine, oracle):
    reply = beside_a_witness(engine, oracle, "abc", stop_token_ids=[2**40], min_tokens=2)
    if CASES[a_stop_token_past_int32][0]:
        assert reply.tokens == oracle.greedy("abc", 12)
    else:
        assert "stop_token_ids contain out-of-vocab" in reply


def a_seed_past_its_type(engine, oracle):
    seed = {"seed": 2**64} if IS_V1 else {"seed": 2**63 - 1, "n": 2}
    assert "parameter=seed" in beside_a_witness(engine, oracle, "abc", temperature=1, **seed)


def too_many_allowed_tokens(engine, oracle):
    served = beside_a_witness(engine, oracle, "abc", allowed_token_ids=[97] * 1024)
    assert served.text == "a" * 12
    refusal = beside_a_witness(engine, oracle, "abc", allowed_token_ids=[97] * 1025)
    assert "allowed_token_ids may have 1024" in refusal


def a_negative_prompt_token(engine, oracle):
    refusal = beside_a_witness(engine, oracle, {"prompt_token_ids": [97, -200]})
    assert ("must have token ids from 0 to 127" if up_to(27) else "out of vocabulary") in refusal


def min_tokens_past_the_context(engine, oracle):
    reply = beside_a_witness(engine, oracle, "ponm" * 63, min_tokens=8)
    assert (reply.tokens, reply.finish_reason) == (oracle.greedy("ponm" * 63, 4), "length")


def a_grammar_that_does_not_compile(engine, oracle):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    def without_the_front_ends_check(llm):
        """It knows more of the bad grammars with each release."""
        grammar = StructuredOutputsParams(regex="(")
        grammar._backend, check = "xgrammar", SamplingParams._validate_structured_outputs
        SamplingParams._validate_structured_outputs = lambda *args: None
        try:
            return run(llm, [("abc", GREEDY), ("abc", GREEDY | {"structured_outputs": grammar})])
        finally:
            SamplingParams._validate_structured_outputs = check

    witness, reply = engine.call(without_the_front_ends_check)
    assert (witness.tokens, reply.finish_reason) == (oracle.greedy("abc", 12), "error")
    if is_patched("broken_grammar"):
        assert "structured_outputs failed to compile" in reply.stop_reason


def a_cache_reset(engine, oracle):
    for resets in ([3], [1, 2, 3, 6]):
        (reply,) = engine.call(run, [("abc", GREEDY | {"max_tokens": 24})], None, resets)
        assert reply.tokens == oracle.greedy("abc")


def a_pause(engine, oracle):
    sampled = {"seed": 1, "top_k": 12, "logprobs": 2, "max_tokens": 16}  # So that drafts fail.
    requests = [("abl", sampled | more) for more in ({"regex": "[a-o]{30}"}, {"bad_words": ["jd"]})]
    expected = engine.call(run, requests)
    for step in (3, 4):
        assert engine.call(partial(run, naps={step: "level 0"}), requests) == expected


def a_stop_string_in_a_draft(engine, oracle):
    text = bytes(oracle.greedy("abc", 12)).decode()
    for end in range(2, 7):
        stops = [text[: end + 1], text[:end]]
        reply = beside_a_witness(engine, oracle, "abc", stop=stops, logprobs=0)
        assert (reply.tokens, reply.stop_reason) == (encode(text[:end]), stops[1])
        assert len(reply.logprobs.values) == end


def a_neighbour_that_names_its_logprobs(engine, oracle):
    fields = [{"logprobs": 3}, {"logprob_token_ids": [5, 6, 7, 8]}, {"logprob_token_ids": []}]
    top, named, _ = engine.generate(["abc"] * 3, fields, **GREEDY)
    for end in range(12):
        (logits,) = oracle.logits([encode("abc") + oracle.greedy("abc", end)])
        best = logits.topk(3).indices.tolist()
        for output, wanted in ((top, best), (named, [best[0], 5, 6, 7, 8])):
            reported = {token: entry.logprob for token, entry in output.logprobs[end].items()}
            expected = {token: float(logits.log_softmax(0)[token]) for token in wanted}
            assert reported == pytest.approx(expected, abs=1e-3)


def prompts_padded_to_the_longest(engine, oracle):
    def watch(worker):
        batch = worker.model_runner.input_batch
        refresh, worker.padded = batch.refresh_metadata, []

        def refreshed():
            refresh()
            worker.padded.append(batch.sampling_metadata.prompt_token_ids is not None)

        batch.refresh_metadata = refreshed

    engine.on_workers(watch)
    engine.generate(["abc"], repetition_penalty=1.1, max_tokens=1)
    assert engine.on_workers(lambda worker: set(worker.padded)) == [{False}]


def a_neighbour_at_the_context_limit(engine, oracle):
    def first_drafts(*neighbours):
        engine.on_workers(probes.record_drafts)
        engine.call(run, [("abc", GREEDY), *neighbours])
        (steps,) = engine.on_workers(probes.recorded, "drafts")
        engine.on_workers(lambda worker: delattr(probes.drafter_of(worker), "_propose"))
        return steps[0][0]

    assert first_drafts(("ponm" * 63 + "ab", GREEDY)) == first_drafts()


def a_thinking_budget(engine, oracle):
    for most in (3, 5):
        reply = beside_a_witness(engine, oracle, "abz", thinking_token_budget=most)
        assert reply.text[: most + 1] == bytes(oracle.greedy("abz", most)).decode() + "X"


# Each case, whether the installed host has its fault, and how that shows: as what stops the engine,
# or as the line of the case that fails.
CASES = {
    a_seed_past_its_type: (True, "Overflow"),
    a_cache_reset: (is_patched("cache_reset"), "assert reply.tokens == "),
    a_pause: (is_patched("resume_after_pause"), "naps="),
    a_stop_string_in_a_draft: (IS_V1, r"assert \(reply.tokens, reply.stop_reason"),
    a_neighbour_that_names_its_logprobs: (IS_V1, "shape mismatch|assert reported == "),
    min_tokens_past_the_context: (up_to(28), "a request never ends"),
    a_thinking_budget: (is_patched("thinking_budget"), "assert reply.text"),
}
if IS_V1:
    CASES |= {
        a_stop_token_past_int32: (up_to(26) or Releases(28, 28).holds(), "(?i)overflow"),
        a_negative_prompt_token: (up_to(27), "out of range"),
        a_grammar_that_does_not_compile: (is_patched("broken_grammar"), "Regex parsing error"),
        prompts_padded_to_the_longest: (True, "worker.padded"),
        a_neighbour_at_the_context_limit: (is_patched("drafts_at_the_limit"), "first_drafts"),
    }
else:
    CASES[too_many_allowed_tokens] = True, "Too many allowed token IDs"


@pytest.mark.parametrize("case", CASES)
def test_with_the_plugin(engine, oracle, case):
    case(engine, oracle)


@pytest.mark.extended
@pytest.mark.parametrize("case", [case for case, (is_faulty, _) in CASES.items() if is_faulty])
@pytest.mark.by_release
def test_the_stock_host_still_fails(oracle, case):
    with eagle3(env=STOCK) as engine:
        beside_a_witness(engine, oracle, "abc")
        with pytest.raises((AssertionError, EngineError)) as failure:
            case(engine, oracle)
    seen = str(failure.traceback[-1].statement)
    if failure.type is EngineError:
        seen = str(failure.value).strip().splitlines()[-1]
    assert re.search(CASES[case][1], seen), seen


@on_v2
@pytest.mark.extended
@pytest.mark.parametrize("env", [{}, STOCK], ids=["plugin", "stock"])
def test_full_graphs_of_mla_at_a_shorter_length(env):
    args = shapes.model_args("deepseek") | with_graphs("FULL_DECODE_ONLY", [8, 16])
    args |= shapes.drafting("mtp", sampled=False, num_speculative_tokens_per_batch_size=[(1, 4, 1)])
    expected, _ = shapes.without_speculation("deepseek")
    # The emulator's attention refuses queries that do not fit the batch.
    outcome = pytest.raises(EngineError, match=r"8 tokens, query ends \[4, 8\], lengths")
    with Engine(**args, env=env) as engine, outcome if env else nullcontext():
        shapes.assert_same(shapes.greedy(shapes.InProcess(engine)), expected, "deepseek")


def test_a_penalty_past_fp32_is_served(engine, oracle):
    fields = {"repetition_penalty": 1e-300, "allowed_token_ids": encode("az")}
    assert beside_a_witness(engine, oracle, "abc", **fields).finish_reason == "length"


@pytest.mark.skipif(not up_to(27), reason="later releases limit the number")
def test_thousands_of_bad_words_beside_a_long_one(engine, oracle):
    words = [f"{number:04}" for number in range(8000)] + ["a" * 8000, "njd"]
    reply = beside_a_witness(engine, oracle, "abc", bad_words=words, max_tokens=24)
    assert "njd" in bytes(oracle.greedy("abc")).decode()
    assert reply.text == engine.generate(["abc"], bad_words=["njd"], temperature=0)[0].text


def test_a_request_is_validated_once(engine):
    def validations(llm):
        from ascend_spec.hosts.validation import RequestValidator

        calls, stock = [], RequestValidator.validate
        probes.before(RequestValidator, "validate", lambda *args: calls.append(args))
        run(llm, [("abc", GREEDY)])
        RequestValidator.validate = stock
        return len(calls)

    assert engine.call(validations) == 1


def test_the_engine_validates_for_a_frontend_without_plugins(engine, oracle):
    def without_the_frontends_part(llm):
        processor, scheduler = llm.llm_engine.input_processor, steering.scheduler_of(llm)
        stock = type(processor).process_inputs.__wrapped__
        processor.process_inputs = stock.__get__(processor)
        scheduler._validating_clients.clear()
        try:
            return run(llm, [("abc", GREEDY), ("abc", {"seed": 2**64})])
        finally:
            del processor.process_inputs
            scheduler.greet_frontend(0)

    witness, reply = engine.call(without_the_frontends_part)
    assert witness.tokens == oracle.greedy("abc", 12)
    assert reply.finish_reason == "error"
    assert "seed must be" in reply.stop_reason


@on_v2
def test_validation_knows_the_widths_of_the_hosts_tables(engine):
    def widths(llm):
        from vllm.v1.worker.gpu.sample import logit_bias as host

        from ascend_spec.hosts.validation import V2_TABLE_WIDTHS

        names = ("ALLOWED_TOKEN_IDS", "LOGIT_BIAS_TOKENS", "STOP_TOKEN_IDS")
        return [*V2_TABLE_WIDTHS.values()], [getattr(host, f"MAX_NUM_{name}") for name in names]

    ours, theirs = engine.call(widths)
    assert ours == theirs


def outcome(stock, **args):
    """Of generating past a limit: the tokens, or None if the engine died."""
    prompt, fields = args.pop("prompt"), args.pop("fields")
    with Engine(env=STOCK if stock else {}, **args) as engine:
        try:
            return engine.tokens([prompt], temperature=0, **fields)[0], engine.log
        except EngineError:
            return None, engine.log


ALSO_STOCK = [False, pytest.param(True, marks=pytest.mark.extended)]


@on_v1
@pytest.mark.parametrize("stock", ALSO_STOCK)
def test_ngram_at_the_context_limit(stock):
    fields = {"allowed_token_ids": encode("a"), "max_tokens": 10}
    args = speculating("ngram") | {"max_model_len": 40, "prompt": "a" * 30, "fields": fields}
    stops = stock and is_patched("ngram_at_the_limit")
    assert outcome(stock, **args)[0] == (None if stops else encode("a" * 10))


def with_32_positions(method, folder, **changes):
    config = Path(shutil.copytree(checkpoint(method), folder / method), "config.json")
    changes["max_position_embeddings"] = 32
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return speculating(method, model=str(config.parent))


@on_v1
@pytest.mark.parametrize("stock", ALSO_STOCK)
@pytest.mark.parametrize(
    "method", ["eagle3", pytest.param("draft_model", marks=pytest.mark.extended)]
)
def test_a_drafter_with_a_short_context(oracle, tmp_path, method, stock):
    if stock and traits.SKIPS_DRAFTS_AT_THE_LIMIT.holds():
        pytest.skip("this release stops drafting instead")
    args = with_32_positions(method, tmp_path)
    tokens, log = outcome(stock, **args, prompt="ponm" * 6, fields={"max_tokens": 16})
    assert tokens == (None if stock else oracle.greedy("ponm" * 6, 16))
    assert ("the drafter has 32 positions, but max_model_len is 256" in log) != stock


@on_v2
@pytest.mark.extended
@pytest.mark.parametrize(("method", "length"), [("eagle3", 16), ("draft_model", 8)])
def test_0_35_extends_a_short_head_and_takes_a_draft_models_context(
    oracle, tmp_path, method, length
):
    args = with_32_positions(method, tmp_path)
    tokens, log = outcome(False, **args, prompt="ponm" * 6, fields={"max_tokens": 16})
    assert tokens == oracle.greedy("ponm" * 6, length)
    assert ("The draft model's max_model_len (32) is smaller" in log) == (length == 8)


@only_with(traits.SKIPS_DRAFTS_AT_THE_LIMIT)
@pytest.mark.parametrize("env", [{}, STOCK], ids=["plugin", "stock"])
def test_a_batch_keeps_its_drafts_beside_a_request_that_outgrows_the_drafter(tmp_path, env):
    with Engine(**with_32_positions("eagle3", tmp_path), env=env, async_scheduling=False) as engine:
        engine.generate(["abc", "ponm" * 10], [GREEDY, GREEDY | {"max_tokens": 40}])
        assert (engine.metric("spec_decode_num_accepted_tokens") == 0) == (env == STOCK)


@on_v1
def test_a_short_context_that_cannot_be_extended_is_refused_as_the_stock_host_dies(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    args = with_32_positions("draft_model", tmp_path, rope_parameters=rope)
    with pytest.raises(EngineError, match="has 64 positions, but max_model_len is 256"):
        Engine(**args)
    assert outcome(True, **args, prompt="ponm" * 14, fields={"max_tokens": 16})[0] is None


@pytest.mark.parametrize("stock", ALSO_STOCK)
def test_text_prompts_in_an_engine_that_takes_embeddings(oracle, stock):
    table = load_file(Path(checkpoint("mtp"), "model.safetensors"))["model.embed_tokens.weight"]
    prompts, args = ["abc", "p", "ponmdd"], speculating("mtp") | {"enable_prompt_embeds": True}
    with Engine(**args, async_scheduling=True, env=STOCK if stock else {}) as engine:
        embedded = {"prompt_embeds": table[encode(prompts[0])]}
        tokens = engine.tokens([*prompts, embedded], temperature=0)
    is_right = tokens == [oracle.greedy(prompt) for prompt in [*prompts, prompts[0]]]
    assert is_right != (stock and is_patched("embeds_beside_drafts"))


@pytest.mark.extended
@pytest.mark.parametrize("stock", [False, True])
def test_a_prompt_of_embeddings_that_takes_two_steps(oracle, stock):
    table = load_file(Path(checkpoint("mtp"), "model.safetensors"))["model.embed_tokens.weight"]
    prompt, args = "ponm" * 12, speculating("mtp") | {"enable_prompt_embeds": True}
    args |= {"max_num_seqs": 4, "max_num_batched_tokens": 37, "async_scheduling": False}
    dies = stock and is_patched("embeds_beside_drafts")
    with (
        Engine(**args, env=STOCK if stock else {}) as engine,
        pytest.raises(EngineError, match="its ID is unknown") if dies else nullcontext(),
    ):
        tokens = engine.tokens([{"prompt_embeds": table[encode(prompt)]}], temperature=0)
        assert tokens == [oracle.greedy(prompt)]


@on_v1
@pytest.mark.extended
@pytest.mark.parametrize("stock", [False, True])
def test_the_context_limit_beside_penalties(oracle, stock):
    """It takes rejected drafts in the last steps, and a penalty that arrives in time for them."""
    prompts = [("ponm" * 12)[: 37 + n % 4] + letter for n, letter in enumerate("abcdefghijklmnop")]
    plain = [(prompt, GREEDY) for prompt in prompts]
    penalised = ("abc", GREEDY | {"bad_words": ["zz"]})  # Those act as penalties do.
    args = speculating("eagle3") | {"max_model_len": 48, "async_scheduling": True}
    # 0.29 dies earlier, of the fault that `drafts_at_the_limit` patches.
    death = "_draft_token_ids" if Releases(29, 29).holds() else "exceed the max model length"
    with (
        Engine(**args, env=STOCK if stock else {}) as engine,
        pytest.raises(EngineError, match=death) if stock else nullcontext(),
    ):
        for arrival in (2, 3, 4):
            *replies, _ = engine.call(run, [*plain, penalised], [0] * len(plain) + [arrival])
            expected = [oracle.greedy(prompt, 48 - len(prompt)) for prompt in prompts]
            assert [reply.tokens for reply in replies] == expected
