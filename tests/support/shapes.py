"""The promises that every shape of deployment keeps, checked on an engine or over HTTP."""

import math
import operator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import pytest
import requests

from tests.checkpoints import POISON, checkpoint, encode
from tests.support.engine import Engine
from tests.support.host import IS_V1

# The last outgrows a KV block and the token budget of a step. Their lengths shrink the batch.
PROMPTS = ["abc", "p", "dd", "ponm" * 34]
LENGTHS = [{"max_tokens": length} for length in ((20, 6, 11, 15) if IS_V1 else (12, 3, 6, 8))]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 96}
# A top-k keeps the tiny models from drawing POISON.
SAMPLING = {"temperature": 1.0, "top_k": 8}
# For logprobs. The host prefills MLA in bf16 whatever the dtype, which shows beside another path.
FP32, MLA_PREFILL, BF16 = 2e-3, 0.03, 0.15
BFLOAT16 = {"dtype": "bfloat16"}
QUANTISED = BFLOAT16 | {"quantization": "ascend"}
TEXT_ONLY = {"language_model_only": True}
MODELS = {
    **dict.fromkeys(["deepseek_v32", "v4", "v4_dspark", "minimax_m3"], BFLOAT16),
    **dict.fromkeys(["deepseek_w8a8", "deepseek_w4a8", "v4_w8a8", "v4_dspark_w8a8"], QUANTISED),
    "minimax_m3_w8a8": QUANTISED,
    **dict.fromkeys(["qwen4", "glm5_next", "v41"], BFLOAT16 | TEXT_ONLY),
    **dict.fromkeys(["qwen4_w4a8", "glm5_next_w8a8", "v41_w8a8"], QUANTISED | TEXT_ONLY),
    "qwen3_5_images": {"limit_mm_per_prompt": {"image": 1, "video": 0}},
    "qwen3_5": TEXT_ONLY,
}


@dataclass(frozen=True)
class Reply:
    tokens: list | None  # None if the request failed.
    logprobs: list = ()


class InProcess:
    def __init__(self, engine):
        self.engine = engine

    def complete(self, prompts, params, **shared):
        outputs = self.engine.generate(prompts, params, ignore_eos=True, logprobs=0, **shared)
        return [
            Reply(None)
            if output.finish_reason == "error"
            else Reply(
                list(output.token_ids),
                [
                    top[token].logprob
                    for token, top in zip(output.token_ids, output.logprobs, strict=True)
                ],
            )
            for output in outputs
        ]

    def counts(self):
        """Drafts, and accepted tokens."""
        return [
            self.engine.metric(f"spec_decode_num_{name}") for name in ("drafts", "accepted_tokens")
        ]


class OverHttp:
    """Requests take turns among `urls`. `servers` are those that decode."""

    def __init__(self, urls, servers):
        self.urls, self.servers = urls, servers

    def complete(self, prompts, params, **shared):
        def post(index):
            body = {
                "prompt": prompts[index],
                "ignore_eos": True,
                "return_token_ids": True,
                "logprobs": 0,
            }
            url = f"{self.urls[index % len(self.urls)]}/v1/completions"
            response = requests.post(url, json=body | shared | params[index], timeout=240)
            if not response.ok:
                assert "logits held NaN" in response.text, self.servers[0].log_file.read_text()[
                    -8000:
                ]
                return Reply(None)
            (choice,) = response.json()["choices"]
            return Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"])

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(post, range(len(prompts))))

    def counts(self):
        names = (f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "accepted_tokens"))
        return [sum(server.metric(name) for server in self.servers) for name in names]


def model_args(model):
    return {"model": checkpoint(model), **SMALL, **MODELS.get(model, {})}


def drafting(method, drafts=3, sampled=True, model="", **settings):
    if method in ("eagle3", "dflash"):
        settings["model"] = checkpoint(f"{model if model == 'windowed' else 'deepseek'}_{method}")
    elif method == "dspark" and model.startswith("minimax_m3"):
        settings["model"] = checkpoint(f"{model}/dspark")
    elif method == "dspark" and not model.startswith("v4"):  # V4 has its own in its checkpoint.
        settings["model"] = checkpoint("block_dspark_deepseek")
    if sampled:
        settings["draft_sample_method"] = "probabilistic"
    return {"speculative_config": {"method": method, "num_speculative_tokens": drafts, **settings}}


def greedy(deployment):
    return deployment.complete(PROMPTS, LENGTHS, temperature=0)


def seeded(deployment):
    params = [{**length, "seed": seed} for seed, length in enumerate(LENGTHS)]
    return deployment.complete(PROMPTS, params, **SAMPLING)


def drafts_are_sampled(deployment):
    """With so many likely tokens, a step accepts about 0.35 argmax drafts, or 1.5 sampled ones."""
    before = deployment.counts()
    params = [{"seed": seed} for seed in range(4)]
    deployment.complete(["abc"] * 4, params, max_tokens=24, temperature=2, top_k=12)
    drafts, accepted = (now - then for now, then in zip(deployment.counts(), before, strict=True))
    return accepted / drafts > 0.75


@cache
def without_speculation(model):
    """Greedy and `coupled` replies, from one eager rank."""
    with Engine(**model_args(model), options={"verification": "coupled"}) as engine:
        return greedy(InProcess(engine)), seeded(InProcess(engine))


def assert_same(replies, expected, model, tolerance=FP32):
    """Logprobs show a wrong cache or state that leaves the likeliest token in place."""
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    tolerance = BF16 if "dtype" in MODELS.get(model, {}) else tolerance
    for reply, wanted in zip(replies, expected, strict=True):
        assert reply.logprobs == pytest.approx(wanted.logprobs, abs=tolerance)


def up_to_close_draws(replies, expected, model):
    """Cuts both seeded replies where they part, if an error within bf16's bound explains it.

    That is so if a bias of that size makes the engine without speculation draw the same token.
    """
    replies, expected = list(replies), list(expected)
    for seed, (reply, wanted) in enumerate(zip(replies, expected, strict=True)):
        if reply.tokens and reply.tokens != wanted.tokens and "dtype" in MODELS.get(model, {}):
            count = [*map(operator.eq, reply.tokens, wanted.tokens)].index(False)
            prompt = {"prompt_token_ids": encode(PROMPTS[seed]) + wanted.tokens[:count]}
            params = {"seed": seed, "max_tokens": 1, "logit_bias": {reply.tokens[count]: BF16}}
            with Engine(**model_args(model), options={"verification": "coupled"}) as engine:
                assert engine.tokens([prompt], **params, **SAMPLING) == [[reply.tokens[count]]]
            for side in (replies, expected):
                side[seed] = Reply(side[seed].tokens[:count], side[seed].logprobs[:count])
    return replies, expected


def largest_gap(replies, expected):
    """Between their logprobs. It is infinite if a token differs.

    A fault shows here whether or not it moves a token, which depends on how the models trained.
    """
    gaps = []
    for reply, wanted in zip(replies, expected, strict=True):
        steps = zip(reply.tokens, wanted.tokens, reply.logprobs, wanted.logprobs, strict=True)
        for token, wanted_token, logprob, wanted_logprob in steps:
            gaps.append(abs(logprob - wanted_logprob) if token == wanted_token else math.inf)
    return max(gaps)


def assert_promises(deployment, model, rule, tolerance=FP32):
    same = partial(assert_same, model=model, tolerance=tolerance)
    expected_greedy, expected_seeded = without_speculation(model)
    same(greedy(deployment), expected_greedy)
    drafts, accepted = deployment.counts()
    assert accepted > drafts / 3, "the drafter is too weak to prove anything"
    if rule == "coupled":
        same(*up_to_close_draws(seeded(deployment), expected_seeded, model))
    else:
        assert drafts_are_sampled(deployment)

    prompts = [PROMPTS[0], f"ab{POISON}c", *PROMPTS[2:]]
    first, failed, *others = deployment.complete(prompts, LENGTHS, temperature=0)
    assert failed.tokens is None
    same([first, *others], [expected_greedy[0], *expected_greedy[2:]])
    same(greedy(deployment), expected_greedy)  # In the blocks that it left.
