"""Resamples the real pair's replies, and counts how often the tools' intervals and tests err."""

import functools
import operator
from dataclasses import replace

import numpy as np

from ascend_spec.tools.acceptance.causes import likely_causes
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.judge import Gate, compare
from ascend_spec.tools.acceptance.prompts import read_prompts
from ascend_spec.tools.acceptance.report import Report
from tests.long_runs.acceptance_by_kind import count_steps
from tests.long_runs.lookup_gain import BATCH, PROMPTS, start
from tests.support.engine import sampling_params

LENGTH, MAX_TOKENS, RUNS, PODS = 3, 48, 2000, 32
SOURCES = {
    "its own requests": {},
    "/metrics": {"by_prompt": {}},
    "a log": {"by_prompt": {}, "requests": 0},
}


def tokens_by_step(llm, messages, temperature):
    llm.steps.clear()
    params = sampling_params(temperature=temperature, max_tokens=MAX_TOKENS)
    llm.chat(messages, params, use_tqdm=False)
    return [*llm.steps.values()]


def counts_of(steps):
    reached = tuple(sum(tokens > 1 + place for tokens in steps) for place in range(LENGTH))
    return Counts(len(steps), LENGTH * len(steps), sum(reached), reached, requests=1)


def resampled(replies, size, draw):
    picks = [replies[place] for place in draw.integers(len(replies), size=size)]
    by_prompt = {str(draw.random()): (reply.drafts, reply.accepted) for reply in picks}
    return replace(functools.reduce(operator.add, picks), by_prompt=by_prompt)


def error_rates(runs, whole):
    def covered(estimates, truth):
        return np.mean([low <= truth <= high for _, low, high in estimates])

    truth = whole.mean_length.value
    rates = [
        covered([getattr(run, kind)[place] for run in runs], rate.value)
        for kind in ("cumulative", "conditional")
        for place, rate in enumerate(getattr(whole, kind))
    ]
    reports, failed = [Report("", run) for run in runs], []
    for first in range(0, len(runs) - PODS, PODS):
        fleet = Report("")
        fleet.add_engines("", {str(n): pod for n, pod in enumerate(runs[first : first + PODS])})
        failed.append(bool(Gate((), 0, [0.95 * truth]).misses(fleet) or likely_causes(fleet)))
    differs = [found.differs for found in map(compare, reports[::2], reports[1::2])]
    lengths = [run.mean_length for run in runs]
    return covered(lengths, truth), min(rates), np.mean(differs), np.mean(failed)


def main():
    prompts = [prompt.messages for path in PROMPTS.values() for prompt in read_prompts(path)]
    draw = np.random.default_rng(0)
    with start(str(LENGTH), BATCH) as engine:
        engine.call(count_steps)
        replies = {t: engine.call(tokens_by_step, prompts, t) for t in (0, 1)}
    print("| temperature | prompts | source | length | worst rate | differs | fleet fails |")
    for temperature, steps in replies.items():
        own = [counts_of(each) for each in steps if each]
        for size in (16, 100):
            runs = [resampled(own, size, draw) for _ in range(RUNS)]
            for source, unknown in SOURCES.items():
                rates = error_rates([replace(run, **unknown) for run in runs], sum(own, Counts()))
                cells = [temperature, size, source, *(f"{rate:.1%}" for rate in rates)]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
