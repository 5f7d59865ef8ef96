"""Draws, from a seed, an engine's features and a traffic for it. `disturbed_traffic` runs them."""

import random
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from ascend_spec import emulator
from ascend_spec.emulator.device_path import SWITCH
from ascend_spec.hosts.releases import Releases
from tests.checkpoints import EOS, LETTERS, POISON, checkpoint, encode
from tests.support import lora, rollouts
from tests.support.engine import (
    speculating,
    thinking_between,
    thinking_up_to_l,
    with_grammar_backend,
    with_graphs,
)
from tests.support.host import IS_V1

SIZE = 7 if IS_V1 else 5
# An engine's kind follows from its number. "chat" is a server with parsers.
KINDS = [
    *("eagle3", "draft_model", "ngram", "mtp", "hybrid mtp", "hybrid ngram", "hybrid mtp", "chat"),
    *("dflash", "dspark" if Releases(25).holds() else "dflash", "eagle3 with LoRA"),
]
# A block has 128 tokens. A hybrid's context has room for blocks that the prefix cache can keep.
CONTEXTS = {"dense": [160, 256], "lora": [160, 256], "qwen3_5": [384, 416]}
STEMS = ["ponm" * 104, "jbobnjdlmoef" * 35]


@dataclass
class Traffic:
    requests: list
    events: dict  # The further arguments of `traffic.run`.


def model_args(model, context):
    args = {"max_model_len": context, "reasoning_config": thinking_between("z", "l")}
    args |= thinking_up_to_l()
    if model == "qwen3_5":
        return args | {"model": checkpoint(model), "language_model_only": True}
    if model == "lora":
        return args | {"enable_lora": True, "max_loras": 2, "max_lora_rank": lora.RANK}
    return args


def draw_engine(seed, folder):
    """Returns the name of a model, and an engine's arguments. `folder` takes their files."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    model = "qwen3_5" if "hybrid" in kind else "lora" if "LoRA" in kind else "dense"
    method = kind.removeprefix("hybrid ").split()[0]
    is_block = method in ("dflash", "dspark")
    drafts = 3 if is_block else draw.randint(1, 4)  # As the tiny heads were trained.
    lookups = 0 if method == "ngram" else random.Random(f"lookups {seed}").choice([0, 0, 1, 3])
    drafts += lookups
    # vllm-ascend 0.25 and 0.26 refuse "probabilistic" for DSpark.
    can_sample = method != "ngram" and not (method == "dspark" and Releases(25, 26).holds())
    sampled = can_sample and draw.random() < 0.7
    options = {"verification": draw.choice(["standard", "block", "coupled"])}
    options |= {"lookup_drafts": lookups} if lookups else {}
    if draw.random() < 0.3:
        options["draft_len_schedule"] = {"1": drafts, "3": draw.randint(0, drafts)}
    settings = {"draft_sample_method": "probabilistic"} if sampled else {}
    if not (sampled or "draft_len_schedule" in options):
        options["draft_len_schedule"] = "auto"
    if is_block and "draft_len_schedule" in options:
        settings["enforce_eager"] = True
    args = speculating(method, drafts, **settings) | model_args(model, draw.choice(CONTEXTS[model]))
    # The tightest budget holds fewer tokens than the drafts of four requests have.
    tight = 4 * drafts + 2
    args |= {
        "options": options,
        "max_num_seqs": 4,
        "max_num_batched_tokens": draw.choice([tight, 37, 64, 512]),
        "num_gpu_blocks_override": draw.choice([4, 5, 32]),
        "enable_prefix_caching": draw.random() < 0.6,
        "async_scheduling": draw.random() < 0.6 and not (method == "ngram" and IS_V1),
    }
    args |= with_grammar_backend(draw.choice(["xgrammar", "guidance", "outlines"]), folder)
    if draw.random() < 0.3 and method != "draft_model":
        most = min(4, args["max_num_batched_tokens"] // (drafts + 1))
        args |= with_graphs("FULL_DECODE_ONLY", [most * (drafts + 1)])
    if draw.random() < 0.25 and emulator.is_active():  # Under the device's rules for operators.
        args["env"], options["backend"] = {SWITCH: "1", "VLLM_CACHE_ROOT": str(folder)}, "torch"
    if model == "qwen3_5":
        # A request has K + 1 blocks, or with prefix caching K + 2, for each of three layers.
        args["num_gpu_blocks_override"] = draw.choice([2, 3, 8]) * (3 * drafts + 9)
        if args["enable_prefix_caching"]:  # A step must then have room for a block.
            args["max_num_batched_tokens"] = draw.choice([130, 140, 512])
    elif model == "dense" and "tokenizer" not in args:  # Embeddings add a token, too many for it.
        args["enable_prompt_embeds"] = draw.random() < 0.3 and method != "draft_model"
    if model != "lora":  # A reload would not bring back the adapters.
        args |= draw.choice([{}, {}, rollouts.SLEEPY, rollouts.SLEEPY_WITH_CLEANUP])
    return model, args


def letters(draw, count):
    return "".join(draw.choices("bdjlmno", k=count))


def draw_prompt(draw, length):
    return (draw.choice(STEMS)[: max(length - 2, 0)] + letters(draw, 2))[:length]


def draw_sampling(draw):
    # The top-k keeps POISON away.
    sampling = {"seed": draw.getrandbits(40), "top_k": 12, "top_p": draw.choice([0.9, 1.0])}
    return draw.choice([{"temperature": 0}, sampling, sampling])


def draw_request(draw, args, adapters):
    # Some prompts outgrow a block, some share it, and some reach the limit.
    context = args["max_model_len"]
    near_a_block = draw.choice(range(128, context, 128)) + draw.randint(-8, 5)
    near_the_limit = context - draw.choice([1, 3, 9])
    length = draw.choice(
        [1, 3, 9, draw.randint(35, 42), *[near_a_block] * 5, *[near_the_limit] * 3]
    )
    prompt = draw_prompt(draw, length)
    fields = {"max_tokens": draw.randint(1, 20 if IS_V1 else 12), "logprobs": draw.randint(0, 3)}
    fields |= draw_sampling(draw)
    if args.get("enable_lora"):
        fields["lora"] = draw.choice([None, *adapters])
    if draw.random() < 0.1:  # It shares no block, as a live request's NaN does reach its sharers.
        poisonous = {"allowed_token_ids": encode(POISON), "max_tokens": draw.randint(1, 2)}
        prompt = (f"{draw.getrandbits(40):X}" + prompt)[:length]
        return draw.choice([(POISON + prompt[1:], fields), (prompt, fields | poisonous)])
    grammar = {"regex": f"[{LETTERS}]{{{draw.randint(1, 8)}}}[XY][a-d]*"}
    features = [
        {"stop": [letters(draw, 2), letters(draw, 1), letters(draw, 2)]},
        {"stop": [letters(draw, 1)], "include_stop_str_in_output": True},
        {"stop_token_ids": encode(letters(draw, 1))},
        {"min_tokens": draw.randint(0, fields["max_tokens"]), "logit_bias": {EOS: 12}},
        {"frequency_penalty": 0.7, "repetition_penalty": 1.2},
        {"bad_words": [letters(draw, 2), letters(draw, 3)]},
        grammar,
        grammar,
        {"prompt_logprobs": 1},
        {"thinking_token_budget": draw.randint(0, 6)},
    ]
    if args.get("enable_prompt_embeds") and draw.random() < 0.4:
        table = load_file(Path(checkpoint("target"), "model.safetensors"))
        return {"prompt_embeds": table["model.embed_tokens.weight"][encode(prompt)]}, fields
    for feature in draw.sample(features, draw.randint(0, 2)):
        fields |= feature
    if "thinking_token_budget" in fields or ("regex" in fields and fields["max_tokens"] % 2):
        prompt = prompt[:-1] + "z"  # The reply starts within a thought.
    return prompt, fields


def draw_traffic(seed, args, adapters):
    draw = random.Random(seed)
    requests = [draw_request(draw, args, adapters) for _ in range(SIZE)]
    arrivals = [draw.choice([0, 0, 0, 2, 5]) for _ in requests]
    resets = draw.sample(range(1, 16), draw.choice([0, 0, 1, 3]))
    aborted = draw.sample(range(SIZE), draw.choice([0, 1, 2]))
    aborts = {arrivals[index] + draw.choice([1, 1, 2, 4, 8]): index for index in aborted}
    forms = list(rollouts.NAPS) if args.get("enable_sleep_mode") else ["level 0"]
    naps = {draw.randint(1, 12): draw.choice(forms) for _ in range(draw.choice([0, 1, 1]))}
    events = {"arrivals": arrivals, "resets": resets, "aborts": aborts, "naps": naps}
    return Traffic(requests, events)


def draw_sessions(seed):
    """Returns the arguments of `traffic.stream_in`. A paused session keeps its blocks."""
    draw, sessions = random.Random(seed), []
    for first in (draw.choice([1, 9, 120]), draw.randint(1, 5)):
        pieces = [draw_prompt(draw, first), *(letters(draw, draw.randint(1, 4)) for _ in range(2))]
        fields = {"max_tokens": draw.randint(1, 6), **draw_sampling(draw)}
        stop = {"stop_token_ids": encode(letters(draw, 2))}
        sessions.append((pieces, fields | draw.choice([{}, stop, {"repetition_penalty": 1.3}])))
    return sessions, draw.choice([(), (0, 0), (draw.randint(0, 3), draw.randint(0, 3))])


def is_poisoned(prompt, fields):
    return POISON in prompt or "allowed_token_ids" in fields
