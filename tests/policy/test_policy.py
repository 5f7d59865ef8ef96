"""Tests the drafting policy in a simulated server, and the alarm for collapsed acceptance."""

import itertools

import numpy as np
import pytest

from ascend_spec.policy.choice import Choice
from ascend_spec.policy.collapse import CollapseAlarm
from ascend_spec.policy.costs import StepCosts, Timing
from ascend_spec.policy.draft_policy import DraftPolicy
from ascend_spec.policy.schedule import Shape, auto_lengths, shapes_with_fewer_passes
from tests.support.traffic_model import Machine, Phase, simulate

MACHINES = {
    "memory-bound": Machine(ridge=256, drafter=0.03),
    "between": Machine(ridge=64, drafter=0.1),
    "compute-bound": Machine(ridge=16, drafter=0.3),
}
SETTLING = 1000  # Steps, of a phase's 3,000.


def auto(longest, lookup=False):
    shapes = [Shape(length, length) for length in auto_lengths(longest)]
    shapes = sorted([*shapes, *(shapes_with_fewer_passes(longest, longest) if lookup else ())])
    return DraftPolicy(lambda size: shapes, shapes[-1], (True, False), rescues=lookup)


def fixed(kinds, rescues=False):
    return DraftPolicy(lambda size: [Shape(3, 3)], Shape(3, 3), kinds, rescues)


def changes(choices):
    return sum(before != after for before, after in itertools.pairwise(choices))


@pytest.mark.parametrize("longest", [3, pytest.param(7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("machine", MACHINES)
def test_it_nears_the_best_length_in_each_phase_and_beats_any_over_all(machine, longest):
    phases = [Phase(size, rate) for size in (1, 8, 64) for rate in (0, 0.3, 0.6, 0.9)]
    np.random.default_rng(0).shuffle(phases)
    runs = simulate(auto(longest), MACHINES[machine], phases, seed=0)
    for run in runs:
        assert run.speed(since=SETTLING) >= 0.97 * run.best_fixed_speed(longest, SETTLING), (
            run.phase
        )
        assert changes([choice.length for choice in run.settled[SETTLING:]]) <= 5, run.phase

    def seconds_for_a_token_in_each(fixed):
        return sum(run.phase.size / run.speed(fixed) for run in runs)

    by_length = [seconds_for_a_token_in_each(Choice(k, True)) for k in range(longest + 1)]
    assert seconds_for_a_token_in_each(None) < min(by_length)


@pytest.mark.parametrize("machine", MACHINES)
def test_it_stops_for_a_useless_drafter_and_comes_back(machine):
    useless, good = simulate(auto(3), MACHINES[machine], [Phase(2, 0), Phase(2, 0.9)], seed=1)
    assert useless.settled[-1].length == 0
    assert np.mean([choice.length for choice in useless.choices]) < 0.2
    assert good.speed(since=SETTLING) > 0.97 * good.best_fixed_speed(3, SETTLING)


@pytest.mark.parametrize(
    ("sampled", "by_argmax", "cost", "wins"),
    [(0.8, 0.55, 0.01, True), (0.65, 0.95, 0.01, False), (0.8, 0.78, 0.3, False)],
)
def test_the_faster_kind_of_draft_wins_and_a_turn_of_the_traffic_is_followed(
    sampled, by_argmax, cost, wins
):
    policy, machine = fixed((True, False)), Machine(256, 0.03, cost)
    turned = Phase(8, 0.3, by_argmax=0.9) if wins else Phase(8, 0.9, by_argmax=0.3)
    runs = simulate(policy, machine, [Phase(8, sampled, by_argmax=by_argmax), turned], seed=2)
    for run, best in zip(runs, (Choice(3, wins), Choice(3, not wins)), strict=True):
        assert set(run.settled[SETTLING:]) == {best}
        assert run.speed(since=SETTLING) > 0.98 * run.speed(best, SETTLING)


def test_it_looks_up_where_that_pays_and_drops_it_where_the_rows_do_not():
    phases = [Phase(8, 0.7, copying=0.5), Phase(128, 0.7, copying=0.5), Phase(8, 0.7, copying=0)]
    runs = simulate(auto(7, lookup=True), Machine(256, 0.1, row=0.02), phases, seed=0)
    assert [run.settled[-1].lookups > 0 for run in runs] == [True, False, False]
    for run in runs:
        assert run.speed(since=SETTLING) >= 0.97 * run.best_fixed_speed(7, SETTLING, lookup=True)
        assert run.speed(since=SETTLING) >= 0.98 * run.best_fixed_speed(7, SETTLING)


def test_only_a_faded_drafter_is_rescued_and_only_while_that_gains():
    rates = [(0.75, 0.5), (0.2, 0), (0.2, 0.4), (0.75, 0.5)]
    phases = [Phase(8, rate, steps=1500, copying=copying) for rate, copying in rates]
    policy = fixed((True,), rescues=True)
    healthy, no_copies, faded, recovered = simulate(policy, MACHINES["between"], phases, seed=0)
    assert not any(choice.replaces for choice in healthy.choices)
    assert no_copies.speed() > 0.99 * no_copies.speed(Choice(3, True))
    assert all(choice.replaces for choice in faded.settled[SETTLING:])
    assert not any(choice.replaces for choice in recovered.choices[SETTLING:])
    assert not policy.has_faded


def test_a_choice_without_a_graph_does_not_spoil_what_is_known_of_the_others():
    costs, settled, odd, other = (
        StepCosts(),
        Choice(7, True),
        Choice(7, True, 4),
        Choice(7, True, 5),
    )
    for _ in range(20):
        costs.add_settled(Timing(4, 1.0))
    for choice, seconds in ((other, 0.8), (odd, 2.0), (odd, 2.0)):
        costs.add_probe((choice, settled), [Timing(4, seconds)] * 6, now=0)
    found = costs.of([(choice, settled) for choice in (odd, other, Choice(7, True, 6))], now=0)
    assert np.exp([cost.mean for cost in found]) == pytest.approx([2.0, 0.8, 0.74], abs=0.05)


def test_a_load_that_never_rests_is_not_probed_for_ever():
    phases = [Phase(size, 0.9, steps=11) for size in (1, 4)] * 150
    runs = simulate(auto(3), MACHINES["memory-bound"], phases, seed=3)
    assert np.mean([choice.length == 3 for run in runs[100:] for choice in run.choices]) > 0.9


def test_a_fixed_schedule_is_followed_at_once():
    policy = DraftPolicy(
        lambda size: [Shape(3, 3) if size <= 16 else Shape(1, 1)], Shape(3, 3), (False,)
    )
    lengths = [policy.choose(size).length for size in (16, 17, 16, 1, 200)]
    assert lengths == [3, 1, 3, 3, 1]


@pytest.mark.parametrize(("accepted", "length"), [(3, 3), (0, 0)])
def test_without_a_clock_it_drops_useless_drafts_and_no_others(accepted, length):
    policy = auto(3)
    for _ in range(500):
        policy.observe(choice := policy.choose(4), [min(accepted, choice.length)] * 4, None)
    assert choice == Choice(length, True)


@pytest.mark.parametrize(
    ("accepted", "said"),
    [
        ([0] * 40, "almost no draft"),
        ([200] * 20 + [95] * 20, "collapsed"),
        ([200] * 20 + [105] * 20, None),
        ([0] * 4, None),
    ],
)
def test_the_alarm_rings_once(accepted, said):
    alarm = CollapseAlarm()
    findings = [finding for count in accepted if (finding := alarm.add(100, count))]
    assert [said in finding for finding in findings] == [True] * bool(said)
