"""What `tune` concludes, on a made-up engine whose best setting is known."""

import itertools
import json
import random
import shlex

import pytest

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.prompts import Prompt
from ascend_spec.tools.tune import render
from ascend_spec.tools.tune.advice import advise
from ascend_spec.tools.tune.results import Results, Setting
from ascend_spec.tools.tune.trials import Trials

KINDS = ("argmax", "standard", "block", "coupled")
SETTINGS = [Setting(0, "argmax"), *itertools.starmap(Setting, itertools.product((1, 2, 3), KINDS))]
PROMPTS = [Prompt([{"content": "short"}]), Prompt([{"content": "too long"}])]
SPECULATIVE = {"method": "mtp", "num_speculative_tokens": 3, "draft_sample_method": "greedy"}


class Simulated:
    """A step is bound by compute from 16 tokens on. An order takes hold two steps later."""

    steps_to_take_hold, a_pass = 2, 0.02

    def __init__(self, rates, seed):
        self.rates, self.draw, self.now = rates, random.Random(seed), 0.0
        self.running, self.ids, self.orders = {}, itertools.count(), [SETTINGS[0]] * 3

    def force(self, setting):
        self.orders[-1] = setting

    def submit(self, prompt):
        if prompt is PROMPTS[1]:
            return None
        self.running[request_id := str(next(self.ids))] = 0
        return request_id

    def abort(self, request_ids):
        self.running.clear()

    def step(self):
        (length, kind, lookups), self.orders = self.orders[0], [*self.orders[1:], self.orders[-1]]
        cost = max(1, len(self.running) * (length + 1) / 16) + self.a_pass * (length - lookups)
        self.now += cost * self.draw.lognormvariate(0, 0.05) + 9 * (0 in self.running.values())
        for request_id, tokens in self.running.items():
            rates = [self.rates[kind]] * (length - lookups) + [self.rates.get("lookup")] * lookups
            passed = (self.draw.random() < rate for rate in (rates if tokens else ()))
            self.running[request_id] += 1 + len(list(itertools.takewhile(bool, passed)))
        progress = [(name, tokens, tokens > 300) for name, tokens in self.running.items()]
        self.running = {name: tokens for name, tokens, finished in progress if not finished}
        return progress


def tuned(rates, concurrencies=(2, 8), seconds=8000, seed=0, prompts=PROMPTS):
    engine, results = Simulated(dict(zip(KINDS, rates, strict=True)), seed), Results(tried=SETTINGS)
    Trials(engine, prompts, results, lambda: engine.now).run(concurrencies, seconds)
    assert seconds <= engine.now < seconds + 20
    return results, advise(results, SPECULATIVE, {"other": 1, "ascend_spec": {"on_nan": "raise"}})


def test_equal_settings_seldom_beat_the_default():
    flags = [tuned([0.6] * 4, [2], 1200, seed)[1].flags or "" for seed in range(40)]
    assert sum("verification" in each or "greedy" in each for each in flags) <= 2


def test_a_loss_against_no_speculation_gets_no_flags():
    results, _ = tuned([0.6] * 4, [2], 2000)
    results.without_speculation = {2: 0.1}
    advice = advise(results, SPECULATIVE, {})
    assert (advice.flags, "without speculation is the fastest" in advice.reasons[-1]) == (
        None,
        True,
    )


def configs_in(flags):
    return [json.loads(config) for config in shlex.split(flags)[1::2]]


@pytest.mark.parametrize(
    ("rates", "speculation", "options"),
    [
        ((0.5, 0.7, 0.7, 0.6), {}, {}),
        ((0.5, 0.6, 0.8, 0.6), {}, {"verification": "block"}),
        ((0.8, 0.6, 0.6, 0.5), {"draft_sample_method": "greedy"}, {}),
    ],
)
def test_the_flags_name_the_best_setting_and_keep_the_users_own(rates, speculation, options):
    results, advice = tuned(rates)
    schedule = {"draft_len_schedule": {"2": 3, "8": 1}}
    assert configs_in(advice.flags) == [
        {"method": "mtp", "num_speculative_tokens": 3, **speculation},
        {"other": 1, "ascend_spec": {"on_nan": "raise", **options, **schedule}},
    ]
    text = render.render(results, advice)
    for said in (
        "No batch above 8",
        "No K above 3",
        "Skipped 1 of the prompts",
        "a prompt of 8 characters",
    ):
        assert said in text


@pytest.mark.parametrize(
    ("rate", "given", "length", "options"),
    [
        (0.9, {}, 7, {"lookup_drafts": 6}),
        (0.9, {"lookup_drafts": 4}, 7, {"lookup_drafts": 6}),
        (0.0, {}, 3, {}),
        (0.0, {"lookup_drafts": 4}, 3, {}),
    ],
)
def test_it_recommends_lookup_where_that_is_faster(rate, given, length, options, tmp_path):
    engine = Simulated({"argmax": 0.8, "lookup": rate}, seed=0)
    engine.a_pass = 0.3
    shapes = [(0, 0), (3, 0), (7, 4), (7, 6), *([] if given else [(7, 0)])]
    results = Results(tried=[Setting(length, "argmax", lookups) for length, lookups in shapes])
    Trials(engine, PROMPTS, results, lambda: engine.now).run([3], 6000)
    advice = advise(results, {"num_speculative_tokens": 7}, {"ascend_spec": given})
    expected = [
        {"num_speculative_tokens": length},
        *([{"ascend_spec": options}] if options else []),
    ]
    assert configs_in(advice.flags) == expected
    assert " 1+6 " in render.render(results, advice)
    render.save_plot(results, tmp_path / "plot.svg")
    assert "3+lookup" in (tmp_path / "plot.svg").read_text()


def test_intervals_cover_the_truth():
    rows = [row for seed in range(8) for row in tuned([0.5] * 4, [2], 800, seed)[0].ranked(2)]
    truths = [2 - 0.5**row.setting.length for row in rows]
    hits = [
        row.mean_length.low <= truth <= row.mean_length.high
        for row, truth in zip(rows, truths, strict=True)
    ]
    assert sum(hits) / len(hits) >= 0.92
    results = tuned([0.5] * 4, [2], 800)[0]
    results.prompts[2] = set(map(str, range(400)))  # Only more prompts narrow them.
    assert all(row.mean_length.high - row.mean_length.low < 0.3 for row in results.ranked(2))


def test_it_recommends_nothing_past_its_evidence(tmp_path):
    results, advice = tuned([0.5] * 4, seconds=100)
    assert advice.flags is None
    assert "Raise --seconds" in advice.reasons[0]
    assert not results.has_a_table
    assert tuned([0.5] * 4, seconds=results.seconds_needed)[0].has_a_table
    results, advice = tuned([0.1] * 4, [32], 2000)
    assert (advice.flags, "without speculation" in advice.reasons[-1]) == (None, True)
    results, _ = tuned([0.2] * 4, [2], 600)
    advice = advise(results, {"method": "mtp", "num_speculative_tokens": 3}, {})
    assert any("cannot be told apart" in reason for reason in advice.reasons)
    assert (advice.flags, advice.reasons[-1].endswith("keep it.")) == (None, True)
    assert " =2 " in render.render(results, advice)
    render.save_plot(results, tmp_path / "plot.svg")
    assert "Concurrency 2" in (tmp_path / "plot.svg").read_text()


def test_the_best_setting_beside_no_speculation():
    results, _ = tuned([0.5] * 4, [2], 800)
    results.without_speculation = {2: 0.3}
    (speedup,) = results.speedups().values()
    assert speedup.value == pytest.approx(0.3 * 1.875 / 1.06, rel=0.15)
    assert any("It does not pay" in reason for reason in advise(results, SPECULATIVE, {}).reasons)


def test_no_prompt_fits():
    with pytest.raises(ToolError, match="too long for the context"):
        tuned([0.5] * 4, prompts=PROMPTS[1:])
