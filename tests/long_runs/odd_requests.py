"""Throws odd but well-typed requests at an engine, beside two witnesses.

A long run: `ascend-spec emulate python -m tests.long_runs.odd_requests --cases 5000`.
"""

import argparse
import json
import random
import time
from collections import Counter
from math import inf, nan

import numpy as np

from tests.checkpoints import VOCAB, encode
from tests.support.engine import Engine, speculating, thinking_between
from tests.support.traffic import Reply, run

CONTEXT, ROUND = 24, 25
INTEGERS = [0, 1, 2, 5, -1, -2, VOCAB, 2**31, 2**40, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63)]
FLOATS = [0.0, 1e-300, 1e-38, 1e-6, 0.5, 1.0, 2.0, 1e38, 1e300, inf, -inf, nan, -1.0, -2.0]
WORDS = ["a", "ab", "bob", " ", "\n", "é", "\0", "\ud800", "</s>", "a" * 900]
GRAMMARS = [
    *({"regex": regex} for regex in ("[a-d]{3}", "", "a*", "(", "é", "a\0", "\ud800", r"(a)\1")),
    *({"choice": choice} for choice in (["ab", "b"], [""], [], ["\0"])),
    *({"json": schema} for schema in ({"type": "integer"}, {}, "", "{", {"$ref": "#/x"}, "false")),
    {"json": {"type": "integer", "minimum": 2**70}},
    {"json": {"type": "integer", "multipleOf": 3}},
    *({"json_object": wanted} for wanted in (True, False)),
    *({"grammar": text} for text in ('root ::= "a"', "root ::= root", "x", 'start: "b"')),
    *({"structural_tag": tag} for tag in ("", "{}", '{"structures": [], "triggers": []}')),
]
WITNESSES = [
    ("abc", {"temperature": 0, "logprobs": 3, "max_tokens": 10}),
    ("ponm", {"seed": 1, "top_p": 0.9, "frequency_penalty": 0.3, "logprobs": 2, "max_tokens": 10}),
]


def strategies(draw):
    """For each field of either host's `SamplingParams`, a way to draw a value."""
    from vllm.sampling_params import (
        RepetitionDetectionParams,
        RequestOutputKind,
        StructuredOutputsParams,
    )

    def one_of(values):
        return lambda: draw.choice(values)

    def token_ids():
        size = draw.choice([0, 1, 1, 2, 3, 20, 128, 129, 1025])
        odd = [draw.choice(INTEGERS)] * (draw.random() < 0.3)
        return [*odd, *draw.choices(range(VOCAB), k=size)]

    def words():
        return draw.choices(WORDS, k=draw.choice([0, 1, 1, 2, 4, 200]))

    integer, number, flag = one_of(INTEGERS), one_of(FLOATS), one_of([True, False])
    kinds = {
        integer: "top_k seed max_tokens min_tokens logprobs prompt_logprobs prompt_logprob_start "
        "thinking_token_budget routed_experts_prompt_start stream_interval "
        "output_text_buffer_length",
        number: "presence_penalty frequency_penalty repetition_penalty temperature top_p min_p",
        flag: "ignore_eos flat_logprobs detokenize skip_special_tokens skip_clone watermarking "
        "spaces_between_special_tokens include_stop_str_in_output skip_reading_prefix_cache",
        token_ids: "stop_token_ids allowed_token_ids logprob_token_ids trace_decode_token_ids",
        words: "stop bad_words",
    }
    return {name: kind for kind, names in kinds.items() for name in names.split()} | {
        "n": one_of([0, 2, 3]),
        "output_kind": one_of(list(RequestOutputKind)),
        "logit_bias": lambda: {token: number() for token in token_ids()},
        "structured_outputs": lambda: StructuredOutputsParams(**draw.choice(GRAMMARS)),
        "extra_args": lambda: {
            draw.choice(["x", "kv_transfer_params"]): draw.choice([integer, words, dict])()
        },
        "repetition_detection": lambda: RepetitionDetectionParams(
            abs(integer()), draw.choice([0, 1]), abs(integer())
        ),
        "prompt_logprob_token_ids": lambda: [token_ids()[:3] for _ in range(draw.randint(0, 2))],
    }


# These fields do their harm together.
COMPANIONS = {
    "stop_token_ids": {"min_tokens": 2},
    "seed": {"n": 2},
    "min_tokens": {"max_tokens": None},
    "repetition_penalty": {"allowed_token_ids": encode("bd")},
    "logit_bias": {"allowed_token_ids": encode("bd")},
    "temperature": {"allowed_token_ids": encode("bd"), "top_p": 0.9},
    "structured_outputs": {"min_tokens": 3},
}


def odd_request(draw):
    """One that vLLM's own class accepts."""
    from vllm import SamplingParams

    ways, names = strategies(draw), SamplingParams.__struct_fields__
    names = [name for name in names if not name.startswith("_")]
    assert not set(names) - set(ways), "a field has no strategy"
    while True:
        fields = {"max_tokens": draw.choice([1, 4, 7])}
        try:
            for name in draw.sample(names, draw.randint(1, 4)):
                fields |= COMPANIONS.get(name, {}) if draw.random() < 0.5 else {}
                fields[name] = ways[name]()
            SamplingParams(**fields)
        except Exception:
            continue
        length = draw.choice([1, 3, 3, 3, CONTEXT - 4, CONTEXT - 1])
        prompt = draw.choices(encode("abdjno"), k=length)
        prompt[0] = draw.choice(INTEGERS) if draw.random() < 0.03 else prompt[0]
        return {"prompt_token_ids": prompt}, fields


def send_as_a_server_does(llm):
    """In one process the engine would get the front end's objects, and not their encoding."""
    from vllm import SamplingParams
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    client = llm.llm_engine.engine_core
    add, encoder, decoder = client.add_request, MsgpackEncoder(), MsgpackDecoder(SamplingParams)

    def send(request):
        request.sampling_params = decoder.decode(encoder.encode(request.sampling_params))
        add(request)

    client.add_request = send


def one_round(llm, seed, size):
    draw = random.Random(seed)
    requests = [odd_request(draw) for _ in range(size)]
    arrivals = [0] * len(WITNESSES) + [draw.randrange(4) for _ in requests]
    try:
        with np.errstate(all="ignore"):
            replies = run(llm, [*WITNESSES, *requests], arrivals)
    except Exception as error:
        shown = "\n".join(f"{prompt} {fields!r:.400}" for prompt, fields in requests)
        raise AssertionError(f"round {seed}:\n{shown}") from error
    return replies[: len(WITNESSES)], replies[len(WITNESSES) :]


def start(method="eagle3", **args):
    sampled = {} if method == "ngram" else {"draft_sample_method": "probabilistic"}
    engine = Engine(
        **speculating(method, **sampled),
        max_model_len=CONTEXT,
        max_logprobs=2 * VOCAB,
        reasoning_config=thinking_between("j", "X"),
        options={"on_nan": "raise"},
        **args,
    )
    engine.call(send_as_a_server_does)
    return engine


def throw(engine, cases, seconds=inf, first_seed=0):
    """Counts how the requests ended."""
    deadline, endings = time.monotonic() + seconds, Counter()
    alone, _ = engine.call(one_round, 0, 0)
    for seed, done in enumerate(range(0, cases, ROUND), start=first_seed):
        witnesses, replies = engine.call(one_round, seed, min(ROUND, cases - done))
        assert witnesses == alone, f"round {seed}"
        endings.update(
            reply.finish_reason if isinstance(reply, Reply) else "refused" for reply in replies
        )
        if time.monotonic() > deadline:
            break
    return endings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--minutes", type=float, default=inf)
    parser.add_argument("--method", default="eagle3")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with start(given.method) as started:
        print(json.dumps(throw(started, given.cases, 60 * given.minutes, given.seed)))
