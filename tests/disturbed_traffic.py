"""Draws an engine's features and a traffic, and holds the replies to those of no speculation.

A long run: `ascend-spec emulate python -m tests.disturbed_traffic --engines 20`.
"""

import argparse
import json
import random
from collections import Counter

from tests.checkpoints import EOS, LETTERS, encode
from tests.support import steering
from tests.support.engine import Engine, speculating
from tests.support.host import IS_V1
from tests.support.traffic import run

CONTEXT, SIZE = 160, 7 if IS_V1 else 5
METHODS = ["eagle3", "draft_model", "ngram", "mtp"]
# A block has 128 tokens. Some prompts outgrow it, some share it, and some reach the context limit.
PROMPT_LENGTHS = [1, 3, 9, 120, 124, 126, 127, 128, 131, CONTEXT - 9, CONTEXT - 3, CONTEXT - 1]
STEMS = ["ponm" * 40, "jbobnjdlmoef" * 14]


def draw_engine(seed):
    draw = random.Random(seed)
    method, drafts = METHODS[seed % len(METHODS)], draw.randint(1, 4)
    sampled = method != "ngram" and draw.random() < 0.7
    options = {"verification": draw.choice(["standard", "block", "coupled"])}
    if draw.random() < 0.3:
        options["draft_len_schedule"] = {"1": drafts, "3": draw.randint(0, drafts)}
    kind = {"draft_sample_method": "probabilistic"} if sampled else {}
    if not (sampled or "draft_len_schedule" in options):
        options["draft_len_schedule"] = "auto"
    return {
        **speculating(method, drafts, **kind),
        "options": options,
        "max_model_len": CONTEXT,
        "max_num_seqs": 4,
        "max_num_batched_tokens": draw.choice([37, 64, 512]),
        "num_gpu_blocks_override": draw.choice([4, 5, 32]),
        "enable_prefix_caching": draw.random() < 0.6,
        "async_scheduling": draw.random() < 0.7 and not (method == "ngram" and IS_V1),
    }


def draw_request(draw):
    def letters(count):
        return "".join(draw.choices("bdjlmno", k=count))

    length = draw.choice(PROMPT_LENGTHS)
    prompt = (draw.choice(STEMS)[: max(length - 2, 0)] + letters(2))[:length]
    fields = {"max_tokens": draw.randint(1, 20 if IS_V1 else 12), "logprobs": draw.randint(0, 3)}
    sampling = {"seed": draw.getrandbits(40), "top_p": draw.choice([0.9, 1.0])}
    fields |= draw.choice([{"temperature": 0}, sampling, sampling])
    features = [
        {"stop": [letters(2), letters(1), letters(2)]},
        {"stop": [letters(1)], "include_stop_str_in_output": True},
        {"stop_token_ids": encode(letters(1))},
        {"min_tokens": draw.randint(0, fields["max_tokens"]), "logit_bias": {EOS: 12}},
        {"frequency_penalty": 0.7, "repetition_penalty": 1.2},
        {"bad_words": [letters(2), letters(3)]},
        {"regex": f"[{LETTERS}]{{{draw.randint(1, 8)}}}[XY][a-d]*"},
        {"prompt_logprobs": 1},
    ]
    for feature in draw.sample(features, draw.randint(0, 2)):
        fields |= feature
    return prompt, fields


def draw_traffic(seed):
    draw = random.Random(seed)
    requests = [draw_request(draw) for _ in range(SIZE)]
    arrivals = [draw.choice([0, 0, 0, 2, 5]) for _ in requests]
    resets = draw.sample(range(1, 16), draw.choice([0, 1, 3]))
    aborts = {draw.randrange(1, 12): draw.randrange(SIZE)} if draw.random() < 0.5 else {}
    return requests, arrivals, resets, aborts


def without_speculation():
    return Engine(options={"verification": "coupled"}, max_model_len=CONTEXT)


def compare(reference, engine_seed, rounds):
    """Counts what happened, to show that the comparison saw it."""
    args, seen = draw_engine(engine_seed), Counter()
    options = args["options"]
    is_sampled = "draft_sample_method" in args["speculative_config"]
    drafts_shape_text = is_sampled and options["verification"] != "coupled"
    with Engine(**args) as engine:
        if options.get("draft_len_schedule") == "auto":
            engine.call(steering.force_by_what_was_accepted)
        for seed in range(engine_seed * 1000, engine_seed * 1000 + rounds):
            requests, *events = draw_traffic(seed)
            unseeded = [] if is_sampled else [("abc", {"top_k": 8, "max_tokens": 30})]
            events[0] += [0] * len(unseeded)
            replies = engine.call(run, requests + unseeded, *events)[: len(requests)]
            expected = reference.call(run, requests)
            for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
                if reply is None:
                    assert index in events[2].values()
                    seen["aborted"] += 1
                    continue
                if drafts_shape_text and "seed" in request[1]:
                    if "draft_len_schedule" in options:
                        continue
                    (expected[index],) = engine.call(run, [request])
                    seen["held to itself alone"] += 1
                assert reply == expected[index], (
                    f"traffic {seed}, {events}, {args}\n{request}\n{reply}\n{expected[index]}"
                )
                seen[reply.finish_reason] += 1
                seen["at the limit"] += reply.num_prompt_tokens + len(reply.tokens) == CONTEXT
        seen["preemptions"] = engine.metric("num_preemptions")
        seen["accepted drafts"] = engine.metric("spec_decode_num_accepted_tokens")
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with without_speculation() as started:
        for number in range(given.seed, given.seed + given.engines):
            print(number, json.dumps(compare(started, number, given.rounds)), flush=True)
