"""Draws an engine's features and a traffic, and holds the replies to those of no speculation.

A long run: `ascend-spec emulate python -m tests.long_runs.disturbed_traffic --engines 20`. With
`--without PATCH` it should fail.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from vllm.tool_parsers import ToolParserManager

from tests.checkpoints import POISON
from tests.long_runs.drawn_traffic import (
    KINDS,
    draw_engine,
    draw_sessions,
    draw_traffic,
    is_poisoned,
    model_args,
)
from tests.support import chat_formats, lora, probes, rollouts, steering
from tests.support.engine import Engine, EngineError, without_patch
from tests.support.host import IS_V1
from tests.support.traffic import replies_in_turn, run, stream_in


def without_speculation(model, args):
    same = {name: args[name] for name in ("structured_outputs_config", "tokenizer") if name in args}
    return Engine(
        **model_args(model, args["max_model_len"]) | same,
        options={"verification": "coupled"},
        enable_prefix_caching=False,
        enable_prompt_embeds=args.get("enable_prompt_embeds", False),
    )


def compare(folder, engine_seed, rounds, before=None):
    """Counts what happened, to show that the comparison saw it."""
    if KINDS[engine_seed % len(KINDS)] == "chat":
        return compare_streams(engine_seed, rounds, before)
    (model, args), seen = draw_engine(engine_seed, folder), Counter()
    adapters = [(n, lora.save_adapter(folder / str(engine_seed), n)[0]) for n in (1, 2)]
    with without_speculation(model, args) as reference, Engine(**args, before=before) as engine:
        for seed in range(engine_seed * 1000, engine_seed * 1000 + rounds):
            if args.get("enable_sleep_mode") and seed % 3 == 1:
                compare_across_sleep(engine, args, level=2 - seed // 3 % 2)
                seen["sleeps"] += 1
            if args["options"].get("draft_len_schedule") == "auto":
                engine.call(steering.force_by_what_was_accepted)
            else:
                engine.call(steering.rescue_in_turns)
            if model == "dense":
                engine.on_workers(probes.set_embedding, ord(POISON), float("nan"))
            traffic = draw_traffic(seed, args, adapters)
            seen += compare_replies(engine, reference, args, traffic, seed)
            seen += compare_sessions(engine, reference, args, seed)
            # A hybrid's blocks hold several types, whose bits may look like NaN.
            if model == "dense":
                engine.generate(["a"] * 2, temperature=0, max_tokens=12, ignore_eos=True)
                assert engine.on_workers(probes.cache_holds_nan) == [False], f"NaN outlives {seed}"
        seen["with looked-up drafts"] = bool(args["options"].get("lookup_drafts"))
        seen["preemptions"] = engine.metric("num_preemptions")
        seen["accepted drafts"] = engine.metric("spec_decode_num_accepted_tokens")
    return seen


def drafts_shape_a_seeded_text(args):
    is_sampled = "draft_sample_method" in args["speculative_config"]
    return is_sampled and args["options"]["verification"] != "coupled"


def compare_replies(engine, reference, args, traffic, seed):
    requests, events, seen = traffic.requests, traffic.events, Counter()
    is_sampled = "draft_sample_method" in args["speculative_config"]
    unseeded = [] if is_sampled else [("abc", {"top_k": 8, "max_tokens": 30})]
    events["arrivals"] += [0] * len(unseeded)
    replies = engine.call(partial(run, **events), requests + unseeded)[: len(requests)]
    # Each of these gives a step another number of drafts than the request would have alone.
    rows = args["max_num_seqs"] * (2 * args["speculative_config"]["num_speculative_tokens"] + 1)
    lengths_vary = "draft_len_schedule" in args["options"] or args["max_num_batched_tokens"] < rows
    lengths_vary |= bool(events["naps"]) and args["async_scheduling"] and IS_V1
    seen.update(f"nap at {form}" for form in events["naps"].values())
    for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        if reply is None:
            assert index in events["aborts"].values()
            seen["aborted"] += 1
            continue
        if is_poisoned(*request):
            seen["with NaN"] += 1
            continue
        assert not isinstance(reply, str), f"traffic {seed}, request {index} is refused: {reply}"
        is_shaped = drafts_shape_a_seeded_text(args) and "seed" in request[1]
        if is_shaped and lengths_vary:
            assert reply.finish_reason != "error", f"traffic {seed}, request {index}"
            continue
        (expected,) = (engine if is_shaped else reference).call(run, [request])
        assert reply == expected, (
            f"traffic {seed}, request {index}, {events}, {args}\n{request}\n{reply}\n{expected}"
        )
        seen[reply.finish_reason] += 1
        seen["held to itself alone"] += is_shaped
        seen["from embeddings"] += "prompt_embeds" in request[0]
        seen["at the limit"] += reply.num_prompt_tokens + len(reply.tokens) == args["max_model_len"]
        seen["with an adapter"] += bool(request[1].get("lora"))
        seen["with a thinking budget"] += "thinking_token_budget" in request[1]
        seen[f"under {args['structured_outputs_config']['backend']}"] += "regex" in request[1]
    return seen


def compare_sessions(engine, reference, args, seed):
    (sessions, gaps), seen = draw_sessions(seed), Counter()
    for session, replies in zip(sessions, engine.call(stream_in, sessions, gaps), strict=True):
        if not (drafts_shape_a_seeded_text(args) and "seed" in session[1]):
            expected = reference.call(replies_in_turn, *session)
            assert replies == expected, f"sessions {seed}, {args}\n{session}\n{replies}\n{expected}"
            seen["streamed in"] += 1
    return seen


def compare_across_sleep(engine, args, level):
    if args["options"].get("draft_len_schedule") == "auto":
        engine.call(steering.force, [(args["speculative_config"]["num_speculative_tokens"], False)])
    else:
        engine.call(steering.never_rescue)
    before = rollouts.accepted_in_a_rollout(engine)
    engine.call(rollouts.sleep_and_reload, level)
    after = rollouts.accepted_in_a_rollout(engine)
    if isinstance(args["options"].get("draft_len_schedule"), dict):
        before, after = before[0][0], after[0][0]  # The rest follows from when each is admitted.
    assert after == before, f"sleep at level {level}, {args}"


def compare_streams(seed, rounds, before):
    parsers = [name for name in chat_formats.FORMATS if name in ToolParserManager.list_registered()]
    parser, drafts = parsers[seed // len(KINDS) % len(parsers)], random.Random(seed).randint(2, 4)
    with (
        tempfile.TemporaryDirectory() as folder,
        chat_formats.reciting_server(
            Path(folder), parser, seed, 2 * rounds, drafts, before=before
        ) as started,
    ):
        assert not (differing := chat_formats.compare_streams(*started)), (parser, differing)
    return Counter({f"streams through {parser}": 2 * rounds})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", metavar="PATCH", type=without_patch)
    given = parser.parse_args()
    failed = []
    with tempfile.TemporaryDirectory() as files:
        for number in range(given.seed, given.seed + given.engines):
            try:
                seen = compare(Path(files), number, given.rounds, given.without)
                print(number, json.dumps(seen), flush=True)
            except (AssertionError, EngineError) as error:
                print(number, "FAILED", str(error)[-4000:], flush=True)
                failed.append(number)
    sys.exit(f"these engines failed: {failed}" if failed else 0)
