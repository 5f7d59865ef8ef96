"""Drives a loopback server with mixed requests: `ascend-spec emulate python -m tests.soak`."""

import argparse
import json
import random
import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil

from tests.checkpoints import LETTERS, POISON, checkpoint
from tests.support.engine import speculating
from tests.support.oracle import Oracle
from tests.support.server import SMALL_AND_EAGER, serve

# The long ones outgrow a KV block, and the cache is too small for all of them.
PROMPTS = ["abc", "dd", ("ponm" * 32)[:124], ("jbob" * 32)[:126]]
KINDS = ["greedy"] * 3 + ["seeded"] * 2 + ["grammar", "logprobs", "cancelled", "nan"]
LENGTH, CLIENTS = 12, 12
MAX_GROWTH_MIB = 48


@contextmanager
def poisoned_server(log_file, *flags, env=None):
    """Its model gives NaN on `POISON`, which the grammar and the seeds keep from other requests."""
    config = speculating("eagle3", draft_sample_method="probabilistic")["speculative_config"]
    flags += ("--speculative-config", json.dumps(config), "--dtype", "float32")
    flags += ("--max-model-len", "256", "--num-gpu-blocks-override", "8", *SMALL_AND_EAGER)
    with serve(checkpoint("poisoned"), *flags, log_file=log_file, env=env) as server:
        yield server


def send(server, client, expected, seed):
    """One request, checked. Returns its kind."""
    choose = random.Random(seed).choice
    kind, prompt = choose(KINDS), choose(PROMPTS)

    def complete(prompt=prompt, **params):
        params = {"max_tokens": LENGTH, "temperature": 0, **params}
        return client.completions.create(model=server.model, prompt=prompt, **params)

    if kind == "greedy":
        assert complete().choices[0].text == expected[prompt]
    elif kind == "seeded":
        text = complete(seed=seed, temperature=0.8, top_p=0.9).choices[0].text
        assert re.fullmatch(f"[{LETTERS}]{{{LENGTH}}}", text)
    elif kind == "grammar":
        grammar = {"structured_outputs": {"regex": "[a-d]{4}X[e-h]{3}"}}
        text = complete(seed=seed, temperature=1, extra_body=grammar).choices[0].text
        assert re.fullmatch("[a-d]{4}X[e-h]{3}", text)
    elif kind == "logprobs":
        (choice,) = complete(logprobs=2).choices
        assert choice.text == expected[prompt]
        assert choice.logprobs.token_logprobs == [
            max(top.values()) for top in choice.logprobs.top_logprobs
        ]
    elif kind == "cancelled":
        with complete(stream=True, max_tokens=100) as stream:
            assert expected[prompt].startswith(next(iter(stream)).choices[0].text)
    else:
        at_prefill = {"prompt": prompt[:-1] + POISON}
        midway = {"logit_bias": {str(ord(POISON)): 100}}
        try:
            list(complete(**choose([at_prefill, midway]), stream=choose([True, False])))
        except openai.APIError as error:
            return kind if "NaN" in str(error) else error
        raise AssertionError("a request with NaN succeeded")
    return kind


def resident_mib(server):
    root = psutil.Process(server.process.pid)
    return (
        sum(process.memory_info().rss for process in (root, *root.children(recursive=True))) / 2**20
    )


def soak(server, oracle, requests):
    expected = {prompt: bytes(oracle.greedy(prompt, LENGTH)).decode() for prompt in PROMPTS}
    failed_before = server.metric("ascend_spec:failed_requests_total")
    kinds, memory, client = Counter(), [], server.client
    with ThreadPoolExecutor(CLIENTS) as pool:
        for quarter in range(4):
            seeds = range(quarter * requests // 4, (quarter + 1) * requests // 4)
            kinds.update(pool.map(lambda seed: send(server, client, expected, seed), seeds))
            memory.append(round(resident_mib(server)))
    preemptions = server.metric("vllm:num_preemptions_total")
    assert set(kinds) == set(KINDS)
    assert server.metric("ascend_spec:failed_requests_total") - failed_before == kinds["nan"]
    assert preemptions > 0
    assert memory[-1] - memory[0] < MAX_GROWTH_MIB
    return {**kinds, "preemptions": preemptions, "MiB after each quarter": memory}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    count, oracle = parser.parse_args().requests, Oracle()
    with tempfile.TemporaryDirectory() as folder, poisoned_server(Path(folder, "log")) as server:
        print(json.dumps(soak(server, oracle, count)))
    oracle.close()
