"""The stated rates hold where requests differ from one another, as real ones do."""

from dataclasses import replace

import numpy as np
import pytest

from ascend_spec.tools.acceptance.causes import likely_causes
from ascend_spec.tools.acceptance.counts import Counts
from ascend_spec.tools.acceptance.judge import Gate, compare
from ascend_spec.tools.acceptance.report import Report

DRAFTS, LENGTH = 40, 3
# Each prompt's rate of acceptance is Beta(4, 2), whose moments these are.
RATES = np.cumprod([(4 + place) / (6 + place) for place in range(LENGTH)])


def run_of(draw, rates, first=0):
    total = Counts()
    for number, rate in enumerate(rates, start=first):
        reached = (draw.random((DRAFTS, LENGTH)) < rate).cumprod(1).sum(0).tolist()
        own = {str(number): (DRAFTS, sum(reached))}
        total += Counts(
            DRAFTS, DRAFTS * LENGTH, sum(reached), tuple(reached), requests=1, by_prompt=own
        )
    return total


@pytest.fixture(scope="module")
def runs():
    draw = np.random.default_rng(0)
    return [run_of(draw, draw.beta(4, 2, 16), 16 * number) for number in range(640)]


def covered(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


@pytest.mark.parametrize("unknown", [{}, {"by_prompt": {}}, {"by_prompt": {}, "requests": 0}])
def test_intervals_cover(runs, unknown):
    runs = [replace(run, **unknown) for run in runs]
    share = covered([run.mean_length for run in runs], 1 + RATES.sum())
    assert 0.92 <= share <= (1 if unknown else 0.98)
    for place, rate in enumerate(RATES):
        assert covered([run.cumulative[place] for run in runs], rate) >= 0.92
        truth = (4 + place) / (6 + place)
        assert covered([run.conditional[place] for run in runs], truth) >= 0.92


def differs(ours, theirs):
    return compare(Report("", ours), Report("", theirs)).differs


def test_a_server_seldom_differs_from_itself_and_a_gain_shows(runs):
    assert np.mean(list(map(differs, runs[::2], runs[1::2]))) <= 0.07
    draw = np.random.default_rng(1)
    prompts = draw.beta(4, 2, (200, 16))
    assert np.mean([differs(run_of(draw, p), run_of(draw, p)) for p in prompts]) <= 0.07
    assert np.mean([differs(run_of(draw, p), run_of(draw, 0.85 * p)) for p in prompts[:40]]) > 0.7


def test_a_fleet_of_equal_pods_passes_a_gate_and_gets_no_hint(runs):
    gate, failed = Gate((), 0, [0.95 * (1 + RATES.sum())]), 0
    for first in range(0, len(runs), 32):
        fleet = Report("")
        fleet.add_engines("", {str(n): pod for n, pod in enumerate(runs[first : first + 32])})
        failed += bool(gate.misses(fleet) or likely_causes(fleet))
    assert failed <= 1


def test_a_repeated_greedy_prompt_adds_nothing(runs):
    assert (runs[0] + runs[0] + runs[0]).mean_length == pytest.approx(runs[0].mean_length)


def test_a_few_drafts_without_positions_have_a_wide_interval():
    few, other = Counts(4, 12, 5), Counts(4, 12, 6)
    assert few.mean_length.high - few.mean_length.low > 2
    assert not differs(few, other)
