"""Draws an engine's features and a traffic, and holds the replies to those of no speculation.

A long run: `ascend-spec emulate python -m tests.disturbed_traffic --engines 20`. With
`--without PATCH` it should fail.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from safetensors.torch import load_file
from vllm.tool_parsers import ToolParserManager

from tests import chat_formats
from tests.checkpoints import EOS, LETTERS, POISON, checkpoint, encode
from tests.support import probes, rollouts, steering
from tests.support.engine import (
    Engine,
    speculating,
    thinking_up_to_l,
    with_graphs,
    without_patch,
)
from tests.support.host import IS_V1
from tests.support.traffic import run

CONTEXT, SIZE = 160, 7 if IS_V1 else 5
# An engine's kind follows from its number. "chat" is a server with parsers.
KINDS = [
    "eagle3",
    "draft_model",
    "ngram",
    "mtp",
    "hybrid mtp",
    "hybrid ngram",
    "hybrid mtp",
    "chat",
]
HYBRID_CONTEXT = 416  # It has room for blocks that the prefix cache can keep.
STEMS = ["ponm" * 104, "jbobnjdlmoef" * 35]


def context_of(model):
    return HYBRID_CONTEXT if model == "qwen3_5" else CONTEXT


def model_args(model):
    args = {"max_model_len": context_of(model), **thinking_up_to_l()}
    if model == "qwen3_5":
        return args | {"model": checkpoint(model), "language_model_only": True}
    return args


def draw_engine(seed):
    """Returns the name of a model, and an engine's arguments."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    model = "qwen3_5" if "hybrid" in kind else "dense"
    method, drafts = kind.split()[-1], draw.randint(1, 4)
    sampled = method != "ngram" and draw.random() < 0.7
    options = {"verification": draw.choice(["standard", "block", "coupled"])}
    if draw.random() < 0.3:
        options["draft_len_schedule"] = {"1": drafts, "3": draw.randint(0, drafts)}
    kind = {"draft_sample_method": "probabilistic"} if sampled else {}
    if not (sampled or "draft_len_schedule" in options):
        options["draft_len_schedule"] = "auto"
    args = speculating(method, drafts, **kind) | model_args(model)
    args |= {
        "options": options,
        "max_num_seqs": 4,
        "max_num_batched_tokens": draw.choice([37, 64, 512]),
        "num_gpu_blocks_override": draw.choice([4, 5, 32]),
        "enable_prefix_caching": draw.random() < 0.6,
        "async_scheduling": draw.random() < 0.6 and not (method == "ngram" and IS_V1),
    }
    if draw.random() < 0.3 and method != "draft_model":
        args |= with_graphs("FULL_DECODE_ONLY", [4 * (drafts + 1)])
    if model == "qwen3_5":
        # A request has K + 1 blocks, or with prefix caching K + 2, for each of three layers.
        args["num_gpu_blocks_override"] = draw.choice([2, 3, 8]) * (3 * drafts + 9)
        if args["enable_prefix_caching"]:  # A step must then have room for a block.
            args["max_num_batched_tokens"] = draw.choice([130, 140, 512])
    else:
        args["enable_prompt_embeds"] = draw.random() < 0.3 and method != "draft_model"
        args |= rollouts.SLEEPY if draw.random() < 0.3 else {}
    return model, args


def draw_request(draw, context, has_embeds):
    def letters(count):
        return "".join(draw.choices("bdjlmno", k=count))

    # A block has 128 tokens. Some prompts outgrow it, some share it, and some reach the limit.
    near_a_block = draw.choice(range(128, context, 128)) + draw.randint(-8, 5)
    near_the_limit = context - draw.choice([1, 3, 9])
    length = draw.choice(
        [1, 3, 9, draw.randint(35, 42), *[near_a_block] * 5, *[near_the_limit] * 3]
    )
    prompt = (draw.choice(STEMS)[: max(length - 2, 0)] + letters(2))[:length]
    fields = {"max_tokens": draw.randint(1, 20 if IS_V1 else 12), "logprobs": draw.randint(0, 3)}
    # The top-k keeps POISON away.
    sampling = {"seed": draw.getrandbits(40), "top_k": 12, "top_p": draw.choice([0.9, 1.0])}
    fields |= draw.choice([{"temperature": 0}, sampling, sampling])
    if draw.random() < 0.1:  # It shares no block, as a live request's NaN does reach its sharers.
        poisonous = {"allowed_token_ids": encode(POISON), "max_tokens": draw.randint(1, 2)}
        prompt = (f"{draw.getrandbits(40):X}" + prompt)[:length]
        return draw.choice([(POISON + prompt[1:], fields), (prompt, fields | poisonous)])
    grammar = {"regex": f"[{LETTERS}]{{{draw.randint(1, 8)}}}[XY][a-d]*"}
    features = [
        {"stop": [letters(2), letters(1), letters(2)]},
        {"stop": [letters(1)], "include_stop_str_in_output": True},
        {"stop_token_ids": encode(letters(1))},
        {"min_tokens": draw.randint(0, fields["max_tokens"]), "logit_bias": {EOS: 12}},
        {"frequency_penalty": 0.7, "repetition_penalty": 1.2},
        {"bad_words": [letters(2), letters(3)]},
        grammar,
        grammar,
        {"prompt_logprobs": 1},
    ]
    if has_embeds and draw.random() < 0.4:
        table = load_file(Path(checkpoint("target"), "model.safetensors"))
        return {"prompt_embeds": table["model.embed_tokens.weight"][encode(prompt)]}, fields
    for feature in draw.sample(features, draw.randint(0, 2)):
        fields |= feature
    if "regex" in fields and fields["max_tokens"] % 2:  # The reply starts within a thought.
        prompt = prompt[:-1] + "z"
    return prompt, fields


def draw_traffic(seed, args):
    draw, has_embeds = random.Random(seed), args.get("enable_prompt_embeds")
    requests = [draw_request(draw, args["max_model_len"], has_embeds) for _ in range(SIZE)]
    arrivals = [draw.choice([0, 0, 0, 2, 5]) for _ in requests]
    resets = draw.sample(range(1, 16), draw.choice([0, 0, 1, 3]))
    aborted = draw.sample(range(SIZE), draw.choice([0, 1, 2]))
    aborts = {arrivals[index] + draw.choice([1, 1, 2, 4, 8]): index for index in aborted}
    return requests, arrivals, resets, aborts


def is_poisoned(prompt, fields):
    return POISON in prompt or "allowed_token_ids" in fields


class References(ExitStack):
    """Engines without speculation, started when they are first needed."""

    def __init__(self):
        super().__init__()
        self._engines = {}

    def of(self, model):
        if model not in self._engines:
            args = model_args(model) | {"enable_prefix_caching": False}
            args |= {
                "options": {"verification": "coupled"},
                "enable_prompt_embeds": model == "dense",
            }
            self._engines[model] = self.enter_context(Engine(**args))
        return self._engines[model]


def compare(references, engine_seed, rounds, before=None):
    """Counts what happened, to show that the comparison saw it."""
    if KINDS[engine_seed % len(KINDS)] == "chat":
        return compare_streams(engine_seed, rounds, before)
    (model, args), seen = draw_engine(engine_seed), Counter()
    with Engine(**args, before=before) as engine:
        for seed in range(engine_seed * 1000, engine_seed * 1000 + rounds):
            if args.get("enable_sleep_mode") and seed % 3 == 1:
                compare_across_sleep(engine, args, level=2 - seed // 3 % 2)
                seen["sleeps"] += 1
            if args["options"].get("draft_len_schedule") == "auto":
                engine.call(steering.force_by_what_was_accepted)
            if model == "dense":
                engine.on_workers(probes.set_embedding, ord(POISON), float("nan"))
            seen += compare_replies(engine, references.of(model), args, seed)
            if (
                model == "dense"
            ):  # A hybrid's blocks hold several types, whose bits may look like it.
                engine.generate(["a"] * 2, temperature=0, max_tokens=12, ignore_eos=True)
                assert engine.on_workers(probes.cache_holds_nan) == [False], f"NaN outlives {seed}"
        seen["preemptions"] = engine.metric("num_preemptions")
        seen["accepted drafts"] = engine.metric("spec_decode_num_accepted_tokens")
    return seen


def compare_replies(engine, reference, args, seed):
    options, seen = args["options"], Counter()
    is_sampled = "draft_sample_method" in args["speculative_config"]
    drafts_shape_text = is_sampled and options["verification"] != "coupled"
    requests, *events = draw_traffic(seed, args)
    unseeded = [] if is_sampled else [("abc", {"top_k": 8, "max_tokens": 30})]
    events[0] += [0] * len(unseeded)
    replies = engine.call(run, requests + unseeded, *events)[: len(requests)]
    for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        if reply is None:
            assert index in events[2].values()
            seen["aborted"] += 1
            continue
        if is_poisoned(*request):
            seen["with NaN"] += 1
            continue
        is_shaped = drafts_shape_text and "seed" in request[1]
        if is_shaped and "draft_len_schedule" in options:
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
    return seen


def compare_across_sleep(engine, args, level):
    if args["options"].get("draft_len_schedule") == "auto":
        engine.call(steering.force, [(args["speculative_config"]["num_speculative_tokens"], False)])
    before = rollouts.accepted_in_a_rollout(engine)
    engine.call(rollouts.sleep_and_reload, level)
    assert rollouts.accepted_in_a_rollout(engine) == before, f"sleep at level {level}, {args}"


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
    with References() as started:
        for number in range(given.seed, given.seed + given.engines):
            seen = compare(started, number, given.rounds, given.without)
            print(number, json.dumps(seen), flush=True)
