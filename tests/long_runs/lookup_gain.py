"""Measures what looked-up drafts gain on the real model pair, beside the stock host.

A contender is "stock:K", "K" for the plugin with no option, or "P+N" for P passes and N looked-up
drafts. The first is the one that the others are compared with. All run at once, and take turns.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ascend_spec.options import OFF_SWITCH
from ascend_spec.tools.acceptance.prompts import BUILT_IN, read_prompts
from tests.long_runs.acceptance_by_kind import DRAFTER, TARGET, count_steps
from tests.support import probes
from tests.support.engine import Engine, sampling_params

_FOLDER = Path(__file__).with_name("prompts")
PROMPTS = {
    "edits": _FOLDER / "edits.jsonl",
    "passages": _FOLDER / "passages.jsonl",
    "chat": BUILT_IN,
}
MAX_TOKENS, BATCH = 128, 16


def start(contender, batch):
    counts = [int(count) for count in contender.removeprefix("stock:").split("+")]
    drafter = {"method": "draft_model", "model": DRAFTER, "num_speculative_tokens": sum(counts)}
    return Engine(
        model=TARGET,
        speculative_config=drafter,
        options={"lookup_drafts": counts[1]} if len(counts) > 1 else None,
        env={OFF_SWITCH: "0"} if contender.startswith("stock:") else None,
        max_num_seqs=batch,
        max_num_batched_tokens=4096,
        kv_cache_memory_bytes=(batch + 1) * (56 << 20),
        max_model_len=384,
    )


def lengths(llm, messages, temperature):
    """Returns each request's tokens and steps, of the steps that had drafts."""
    llm.steps.clear()
    params = sampling_params(temperature=temperature, max_tokens=MAX_TOKENS)
    llm.chat(messages, params, use_tqdm=False)
    by_arrival = sorted(llm.steps, key=lambda name: int(name.partition("-")[0]))
    return [(sum(llm.steps[name]), len(llm.steps[name])) for name in by_arrival]


def speed(llm, messages, temperature):
    """Returns one request's tokens after the first, and the seconds that they took."""
    (prompt,), engine, stamps = llm._preprocess_chat([messages]), llm.llm_engine, []
    engine.add_request(
        "0-", prompt, sampling_params(temperature=temperature, max_tokens=MAX_TOKENS)
    )
    while engine.has_unfinished_requests():
        stamps += [(len(out.outputs[0].token_ids), time.perf_counter()) for out in engine.step()]
    return [np.subtract(stamps[-1], stamps[0]).tolist()]


def show(title, results):
    """The intervals resample the requests, each with its results on all contenders."""
    base = np.array(next(iter(results.values())))
    picks = np.random.default_rng(0).integers(len(base), size=(2000, len(base)))

    def estimate(pairs, over=None):
        value, resampled = (np.divide(*each.sum(-2).T) for each in (pairs, pairs[picks]))
        if over is not None:
            value, resampled = (
                value / np.divide(*over.sum(0)),
                resampled / np.divide(*over[picks].sum(1).T),
            )
        return "{:.2f} [{:.2f}, {:.2f}]".format(value, *np.quantile(resampled, (0.025, 0.975)))

    for name, pairs in results.items():
        pairs = np.array(pairs)
        print(f"| {title} | {name} | {estimate(pairs)} | {estimate(pairs, base)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["length", "speed"])
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--kinds", default=",".join(PROMPTS))
    parser.add_argument("--temperatures", default="0,1")
    parser.add_argument("--random-drafter", action="store_true")
    args = parser.parse_args()
    batch = BATCH if args.measure == "length" else 1
    with ExitStack() as stack:
        engines = {name: stack.enter_context(start(name, batch)) for name in args.contenders}
        for engine in engines.values():
            engine.call(count_steps)
            if args.random_drafter:
                engine.on_workers(probes.randomise_the_drafter)
        for kind in args.kinds.split(","):
            prompts = [prompt.messages for prompt in read_prompts(PROMPTS[kind])]
            for temperature in map(float, args.temperatures.split(",")):
                measure, turns = speed, prompts
                if args.measure == "length":
                    measure, turns = (
                        lengths,
                        [prompts * (BATCH // len(prompts) if temperature else 1)],
                    )
                results = {name: [] for name in engines}
                for turn in turns:
                    for name, engine in engines.items():
                        results[name] += engine.call(measure, turn, temperature)
                show(f"{kind} | {temperature:g}", results)


if __name__ == "__main__":
    main()
