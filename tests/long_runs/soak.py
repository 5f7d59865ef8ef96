"""Drives a loopback server with mixed requests, and watches its replies and its memory."""

import argparse
import json
import random
import re
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import pairwise
from pathlib import Path

import openai
import psutil
import torch

from tests.checkpoints import POISON, VOCAB, checkpoint
from tests.support.engine import Engine, engine_args, speculating, with_graphs
from tests.support.oracle import Oracle
from tests.support.server import as_flags, serve
from tests.support.shapes import drafting

# The long ones outgrow a KV block, and the cache is too small for all of them.
PROMPTS = ["abc", "dd", ("ponm" * 32)[:124], ("jbob" * 32)[:126]]
KINDS = ["greedy"] * 2 + ["seeded"] * 3 + ["grammar", "logprobs", "cancelled", "nan"]
SAMPLING = {"temperature": 0.8, "top_p": 0.9}
LENGTH, CLIENTS, STRETCHES = 12, 64, 10
MAX_BYTES_A_REQUEST = 2500
FEWEST_TO_SHOW_A_LEAK = 2000


def settings(shape):
    """The model gives NaN on `POISON`, which top-k and top-p keep from other requests."""
    if shape == "dense":
        args = speculating("eagle3", draft_sample_method="probabilistic")
        return args | {"model": checkpoint("poisoned"), "num_gpu_blocks_override": 8}
    args = drafting("deepseek_mtp") | with_graphs("FULL_DECODE_ONLY", [64, 192])
    args |= {"model": checkpoint("deepseek"), "num_gpu_blocks_override": 52, "max_num_seqs": 48}
    return args | {"options": {"verification": "coupled"}}


def poisoned_server(log_file, *flags, env=None, shape="dense"):
    args = engine_args(**settings(shape))
    return serve(args.pop("model"), *as_flags(args), *flags, log_file=log_file, env=env)


@cache
def reference(shape, seeds=8):
    """{(prompt, seed): text}, made without the server. The seed None stands for greedy."""
    with closing(Oracle("target" if shape == "dense" else shape)) as oracle:
        tokens = {(prompt, None): oracle.greedy(prompt, LENGTH) for prompt in PROMPTS}
        cases = [(prompt, seed) for prompt in PROMPTS for seed in range(seeds)]
        if shape == "dense":  # Under `standard` the drafts count: another engine, one at a time.
            with Engine(**settings(shape)) as engine:
                for prompt, seed in cases:
                    params = {"seed": seed, "max_tokens": LENGTH, **SAMPLING}
                    (tokens[prompt, seed],) = engine.tokens([prompt], **params)
        else:  # The host prefills MLA in bf16, so a seed counts only if no draw of it is close.
            noises = 0.05 * torch.randn(24, VOCAB, generator=torch.Generator().manual_seed(0))
            for prompt, seed in cases:
                text = oracle.coupled(prompt, LENGTH, seed, **SAMPLING)
                if all(oracle.coupled(prompt, LENGTH, seed, n, **SAMPLING) == text for n in noises):
                    tokens[prompt, seed] = text
    assert len(tokens) > 2 * len(PROMPTS)
    return {case: bytes(text).decode() for case, text in tokens.items()}


def send(server, client, expected, number):
    """One request, checked. Returns its kind."""
    choose = random.Random(number).choice
    kind, prompt = choose(KINDS), choose(PROMPTS)
    greedy = expected[prompt, None]

    def complete(prompt=prompt, **params):
        params = {"max_tokens": LENGTH, "temperature": 0, **params}
        return client.completions.create(model=server.model, prompt=prompt, **params)

    if kind == "greedy":
        assert complete().choices[0].text == greedy
    elif kind == "seeded":
        prompt, seed = choose([case for case in expected if case[1] is not None])
        text = complete(prompt, seed=seed, **SAMPLING).choices[0].text
        assert text == expected[prompt, seed], f"a seeded reply differs: {prompt}, {seed}, {text}"
    elif kind == "grammar":
        # A drafter knows no grammar, and without a top-k would now and then draft POISON.
        grammar = {"structured_outputs": {"regex": "[a-d]{4}X[e-h]{3}"}, "top_k": 8}
        text = complete(temperature=1, extra_body=grammar).choices[0].text
        assert re.fullmatch("[a-d]{4}X[e-h]{3}", text)
    elif kind == "logprobs":
        (choice,) = complete(logprobs=2).choices
        assert choice.text == greedy
        assert choice.logprobs.token_logprobs == [
            max(top.values()) for top in choice.logprobs.top_logprobs
        ]
    elif kind == "cancelled":
        with complete(stream=True, max_tokens=100, frequency_penalty=1e-6) as stream:
            text = next(iter(stream)).choices[0].text
            assert greedy.startswith(text[:LENGTH])
    else:
        at_prefill = {"prompt": prompt[:-1] + POISON}
        midway = {"logit_bias": {str(ord(POISON)): 100}}
        try:
            list(complete(**choose([at_prefill, midway]), stream=choose([True, False])))
        except openai.APIError as error:
            return kind if "NaN" in str(error) else error
        raise AssertionError("a request with NaN succeeded")
    return kind


def resident_bytes(server):
    root = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))


def soak(server, expected, requests):
    kinds, memory, client, size = Counter(), [], server.client, requests // STRETCHES
    with ThreadPoolExecutor(CLIENTS) as pool:
        for stretch in range(STRETCHES):
            numbers = range(stretch * size, (stretch + 1) * size)
            kinds.update(pool.map(lambda number: send(server, client, expected, number), numbers))
            memory.append(resident_bytes(server))
    preemptions = server.metric("vllm:num_preemptions_total")
    assert set(kinds) == set(KINDS), kinds
    assert server.metric("ascend_spec:failed_requests_total") == kinds["nan"]
    assert preemptions > 0
    # A leak shows in every stretch, and a heap that is still settling in few of the later ones.
    settled = memory[2:]
    growth = statistics.median(b - a for a, b in pairwise(settled)) / size
    if requests >= FEWEST_TO_SHOW_A_LEAK:
        assert growth < MAX_BYTES_A_REQUEST, f"{growth:.0f} bytes leak with each request"
    mib = [round(size / 2**20, 1) for size in memory]
    return {**kinds, "preemptions": preemptions, "MiB": mib, "bytes a request": round(growth)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=FEWEST_TO_SHOW_A_LEAK)
    parser.add_argument("--shape", choices=["dense", "deepseek"], default="dense")
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        poisoned_server(Path(folder, "log"), shape=given.shape) as started,
    ):
        print(json.dumps(soak(started, reference(given.shape), given.requests)))
