"""Holds a hybrid model's server with MTP to one without speculation, under mixed requests.

A long run: `ascend-spec emulate python -m tests.long_runs.mixed_requests --requests 2000`.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import requests

from tests.long_runs.drawn_traffic import CONTEXTS, draw_request, is_poisoned
from tests.support import shapes
from tests.support.engine import engine_args
from tests.support.server import as_flags, serve
from tests.support.traffic import Close

HYBRID_CONTEXT = max(CONTEXTS["qwen3_5"])
CLIENTS, REPEATS = 24, 5  # A request is sent several times, each beside other neighbours.


def draw_bodies(count):
    draw, bodies = random.Random(0), []
    while len(bodies) < count:
        prompt, fields = draw_request(draw, {"max_model_len": HYBRID_CONTEXT}, adapters=())
        if is_poisoned(prompt, fields) or "thinking_token_budget" in fields:  # It has no marks.
            continue
        if regex := fields.pop("regex", None):
            fields["structured_outputs"] = {"regex": regex}
        fields["max_tokens"] = min(fields["max_tokens"], HYBRID_CONTEXT - len(prompt))
        fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])
        bodies.append({"prompt": prompt, "return_token_ids": True, **fields})
    return bodies


def reply_of(server, body):
    response = requests.post(f"{server.url}/v1/completions", json=body, timeout=1200)
    assert response.ok, (body, response.text)
    (choice,) = response.json()["choices"]
    logprobs = Close(dict(enumerate(choice["logprobs"]["token_logprobs"])))
    return choice["finish_reason"], choice["token_ids"], choice["text"], logprobs


def replies_of(log_file, bodies, **args):
    """Returns them, and the number of drafts that the server accepted."""
    shape = {"max_model_len": HYBRID_CONTEXT, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    args = engine_args(**shapes.model_args("qwen3_5") | shape | args)
    with (
        serve(args.pop("model"), *as_flags(args), log_file=log_file) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        replies = list(pool.map(partial(reply_of, server), bodies))
        return replies, server.metric("vllm:spec_decode_num_accepted_tokens_total")


def compare(folder, count, **args):
    """Counts what happened, to show that the comparison saw it."""
    bodies = draw_bodies(count // REPEATS)
    expected, _ = replies_of(folder / "plain", bodies, options={"verification": "coupled"})
    order = random.Random(1).sample(range(len(bodies)), count, counts=[REPEATS] * len(bodies))
    sent, drafter = [bodies[i] for i in order], shapes.drafting("mtp", sampled=False)
    replies, accepted = replies_of(folder / "mtp", sent, **drafter, **args)
    seen = Counter({"accepted drafts": int(accepted)})
    for index, body, reply in zip(order, sent, replies, strict=True):
        assert reply == expected[index], (body, reply, expected[index])
        seen.update([reply[0], "grammar" if "structured_outputs" in body else "no grammar"])
        seen["at the limit"] += len(body["prompt"]) + len(reply[1]) == HYBRID_CONTEXT
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--async-scheduling", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as logs:
        print(
            json.dumps(compare(Path(logs), given.requests, async_scheduling=given.async_scheduling))
        )
