"""Measures the mean acceptance length of the real model pair at temperature 1, by kind of request.

Its arguments are [--rule RULE] KIND=REQUESTS...
A kind is plain, seeded, grammar or crowded. ASCEND_SPEC=0 gives the stock host.
"""

import argparse
from collections import defaultdict

import numpy as np

from ascend_spec.tools.acceptance.prompts import BUILT_IN, read_prompts
from tests.support import probes, steering
from tests.support.engine import Engine, sampling_params

TARGET, DRAFTER = (f"HuggingFaceTB/SmolLM2-{size}M-Instruct" for size in (360, 135))
BATCH, CROWD = 64, 384  # The draft cache has room for 226.
KINDS = {
    "plain": lambda index: {},
    "seeded": lambda index: {"seed": index},
    "grammar": lambda index: {"regex": r"[ -~\n]+"},
    "crowded": lambda index: {"max_tokens": 32},
}


def count_steps(llm):
    """From now on, `llm.steps` has the number of tokens of each request's steps."""
    llm.steps = defaultdict(list)

    def count(step, output):
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            if step.scheduled_spec_decode_tokens.get(name) and tokens:
                llm.steps[name].append(len(tokens))

    probes.before(steering.scheduler_of(llm), "update_from_output", count)


def compare_with_standard(worker):
    """Keeps how many more of each request's drafts `block` is expected to accept than `standard`.

    Both keep a draft with a chance that is a running product of p / q. `standard` caps each factor
    at 1, and `block` only the product. Counting tokens would take ten times the drafts to show it.
    """
    backend, worker.gains = probes.verifier_of(worker).backend, []

    def compare(logits, bounds, drafts, batch, q, **serving):
        for request, tokens in enumerate(drafts.tolist() if q is not None else ()):
            first = request * (len(tokens) + 1) if bounds is None else int(bounds[request])
            is_whole = bounds is None or bounds[request + 1] - first == len(tokens) + 1
            if not is_whole or min(tokens, default=-1) < 0 or (slot := q.slots[request]) < 0:
                continue
            block, standard, gain = 1.0, 1.0, 0.0
            for step, token in enumerate(tokens):
                rows = logits[first + step], q.logits[slot, step]
                target, drafter = (float(row.float().softmax(0)[token]) for row in rows)
                block = min(block * target / drafter, 1)
                standard *= min(target / drafter, 1)
                gain += block - standard
            worker.gains.append(gain)

    probes.before(backend, "verify", compare)


def run(llm, messages, params):
    """Returns each request's tokens and drafts, and whether it found the draft cache full."""
    llm.steps.clear()
    coupled_request_ids = set()
    worker = llm.llm_engine.model_executor.driver_worker
    if state := getattr(worker, "spec_state", None):
        probes.before(
            state.verifier,
            "verify",
            lambda _: coupled_request_ids.update(state.draft_sampler.coupled_request_ids),
        )
    llm.chat(messages, [sampling_params(**each) for each in params], use_tqdm=False)
    return [
        (sum(steps), len(steps), name in coupled_request_ids) for name, steps in llm.steps.items()
    ]


def show(name, requests):
    """The interval takes requests as independent, and not their drafts."""
    tokens, drafts, _ = np.array(requests).T
    mean = tokens.sum() / drafts.sum()
    reach = 1.96 * np.sqrt(((tokens - mean * drafts) ** 2).sum()) / drafts.sum()
    print(
        f"{name}: {mean:.3f} [{mean - reach:.3f}, {mean + reach:.3f}], {drafts.sum()}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rule")
    parser.add_argument("runs", nargs="+", type=lambda text: text.split("="))
    args, prompts = parser.parse_args(), read_prompts(BUILT_IN)
    with Engine(
        model=TARGET,
        speculative_config={"method": "draft_model", "model": DRAFTER, "num_speculative_tokens": 3},
        options=args.rule and {"verification": args.rule},
        max_num_seqs=CROWD,
        max_num_batched_tokens=4096,  # The stock host rewinds a seed in a chunk; a CPU cannot.
        kv_cache_memory_bytes=7 << 30,
        max_model_len=192,
    ) as engine:
        engine.call(count_steps)
        if args.rule == "block":
            engine.on_workers(compare_with_standard)
        for kind, count in args.runs:
            requests, size = [], CROWD if kind == "crowded" else BATCH
            for first in range(0, int(count), size):
                indices = range(first, min(first + size, int(count)))
                messages = [prompts[index % len(prompts)].messages for index in indices]
                params = [{"max_tokens": 64, **KINDS[kind](index)} for index in indices]
                requests += engine.call(run, messages, params)
            show(kind, requests)
            if late := [request for request in requests if request[2]]:
                show("  of those, without room in the cache", late)
        if args.rule == "block":
            (gains,) = engine.on_workers(probes.recorded, "gains")
            show("block less standard, on the same drafts", [(gain, 1, False) for gain in gains])


if __name__ == "__main__":
    main()
