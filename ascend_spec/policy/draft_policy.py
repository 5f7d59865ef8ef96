"""Chooses how many drafts to make, and of which kind, to get the most tokens a second.

A load is a range of batch sizes, and each has a settled choice. Now and then a rival choice is
probed for a few steps, and takes its place if it is surely better. A choice rests on past steps
alone, never on a draft that awaits verification, so it cannot bias the output.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_spec.policy.estimates import Acceptance, Estimate, StepCosts, Timing

_DECIDING_EVERY = 8  # In steps.
_SHORTEST_PROBE, _LONGEST_PROBE, _TIMED_STEPS = 4, 32, 6  # In steps.
_MARGIN = 0.01  # A smaller gain in tokens a second is not worth a change.
_USELESS = 0.015  # Drafts that add a smaller share of the tokens are not worth making.
# The share of the time that probes may cost. It halves with each that fails.
_FIRST_BUDGET, _POSSIBLE_BUDGET, _LAST_BUDGET = 0.1, 0.02, 0.007
_LEAST_LOSS = 0.2  # The least that a probed step is charged, as it may run without a graph.
_LOAD_RATIO = math.sqrt(2)  # Between the batch sizes of neighbouring loads.


class Choice(NamedTuple):
    length: int
    sampled: bool


@dataclass
class _Load:
    lengths: Sequence[int]
    settled: Choice
    costs: StepCosts = field(default_factory=StepCosts)
    budget: float = _FIRST_BUDGET
    # For each choice, the step of its last probe and the steps that this lost.
    probed: dict[Choice, tuple[int, float]] = field(default_factory=dict)

    def has_earned(self, rival: Choice, budget: float, now: int) -> bool:
        # The first kind of draft is the better one as a rule, so the other can wait.
        head_start = 0 if rival.sampled == self.settled.sampled else 2 * _SHORTEST_PROBE
        then, lost_steps = self.probed.get(rival, (0, head_start))
        return lost_steps <= budget * (now - then)


@dataclass
class _Probe:
    choice: Choice
    start: int
    timings: list[Timing] = field(default_factory=list)


class DraftPolicy:
    """Chooses each step's drafts from the acceptance and the step times that it has observed."""

    def __init__(
        self,
        lengths_at: Callable[[int], Sequence[int]],  # By batch size: those allowed, rising.
        num_spec_tokens: int,
        kinds: Sequence[bool],  # Whether drafts are sampled; the first is tried first.
    ) -> None:
        self._lengths_at, self._kinds = lengths_at, kinds
        self._acceptance = {kind: Acceptance(num_spec_tokens) for kind in kinds}
        self._loads: dict[tuple[int, tuple[int, ...]], _Load] = {}
        self._load, self._level = _Load((), Choice(num_spec_tokens, kinds[0])), -2
        self._probe: _Probe | None = None
        self._now = 0

    @property
    def settled(self) -> Choice:
        """Returns the choice that is used at the current load, outside probes."""
        return self._load.settled

    def choose(self, batch_size: int) -> Choice:
        """Returns the drafts to make at the end of a step. Call it once a step."""
        self._now += 1
        self._follow_the_load(batch_size)
        if (probe := self._probe) is not None:
            if self._is_over(probe):
                self._conclude(probe)
        elif self._now % _DECIDING_EVERY == 0:
            self._consider_a_probe()
        return self._probe.choice if self._probe else self.settled

    def observe(self, choice: Choice, accepted: Sequence[int], seconds: float | None) -> None:
        """Records a step that verified drafts of `choice`.

        `seconds` is its duration, or None if the step also did other work.
        """
        for acceptance in self._acceptance.values():
            acceptance.fade(len(accepted))
        self._acceptance[choice.sampled].add(choice.length, accepted)
        if seconds and choice == self.settled:
            self._load.costs.add_settled(Timing(len(accepted), seconds))
        elif seconds and self._probe is not None and choice == self._probe.choice:
            self._probe.timings.append(Timing(len(accepted), seconds))

    def _follow_the_load(self, batch_size: int) -> None:
        level, lengths = math.log(batch_size, _LOAD_RATIO), tuple(self._lengths_at(batch_size))
        # Loads overlap, so that a batch on the edge of two stays with one.
        if abs(level - self._level) < 0.9 and lengths == self._load.lengths:
            return
        if self._probe is not None:
            self._conclude(self._probe)
        self._level = round(level)
        nearest = min(lengths, key=lambda length: abs(length - self.settled.length))
        carried = self.settled._replace(length=nearest)
        self._load = self._loads.setdefault((self._level, lengths), _Load(lengths, carried))
        if carried != self.settled and self._gain(carried).mean > -_MARGIN:
            self._settle_on(carried)

    def _consider_a_probe(self) -> None:
        if (shorter := self._without_useless_drafts()) != self.settled:
            self._settle_on(shorter)
            self._load.budget = _POSSIBLE_BUDGET
        if not self._load.costs.has_a_baseline:
            return
        gains = {rival: self._gain(rival) for rival in self._rivals(2)}
        hopeful = {rival: gains[rival] for rival in gains if not self._is_useless(rival)}
        likely = [rival for rival, gain in hopeful.items() if gain.mean > _MARGIN]
        possible = [rival for rival, gain in hopeful.items() if gain.bound(1.5) > _MARGIN]
        load = self._load
        for rivals, budget in (
            (likely, _FIRST_BUDGET),
            (possible, max(load.budget, _POSSIBLE_BUDGET)),
            (self._rivals(1), load.budget),  # So that no wrong estimate lasts.
        ):
            share = budget / max(len(rivals), 1)
            due = [rival for rival in rivals if load.has_earned(rival, share, self._now)]
            if due:
                self._probe = _Probe(max(due, key=lambda rival: gains[rival].mean), self._now)
                return

    def _is_over(self, probe: _Probe) -> bool:
        steps = self._now - probe.start
        if len(probe.timings) >= _TIMED_STEPS or steps >= _LONGEST_PROBE:
            return True
        # Acceptance alone may show that the other kind of draft loses.
        differs_in_kind = probe.choice.length == self.settled.length
        may_end = differs_in_kind and steps >= _SHORTEST_PROBE
        return may_end and self._gain(probe.choice).bound(2) < 0

    def _conclude(self, probe: _Probe) -> None:
        self._probe, load = None, self._load
        if is_timed := len(probe.timings) >= _TIMED_STEPS / 2:
            prior = self._likely_cost(probe.choice)
            load.costs.add_probe(probe.choice, probe.timings, prior, self._now)
        gain = self._gain(probe.choice)
        if is_timed and gain.bound(-1.5) > _MARGIN and not self._is_useless(probe.choice):
            self._settle_on(probe.choice)
            return
        loss = math.exp(self._cost(probe.choice).mean) * (1 - math.exp(gain.mean))
        load.probed[probe.choice] = self._now, (self._now - probe.start) * max(loss, _LEAST_LOSS)
        load.budget = max(load.budget / 2, _LAST_BUDGET)

    def _settle_on(self, choice: Choice) -> None:
        load = self._load
        load.costs.move(self.settled, choice, self._likely_cost(choice), self._now)
        load.settled, load.budget = choice, _FIRST_BUDGET

    def _rivals(self, reach: int) -> list[Choice]:
        """Returns the lengths within `reach` places of the settled one, and the other kind."""
        (length, sampled), lengths = self.settled, self._load.lengths
        place = lengths.index(length)
        near = lengths[max(place - reach, 0) : place + reach + 1]
        rivals = [Choice(other, sampled) for other in near if other != length]
        if length := length or next(filter(None, lengths), 0):
            rivals += [Choice(length, kind) for kind in self._kinds if kind != sampled]
        return rivals

    def _is_useless(self, rival: Choice) -> bool:
        """Returns whether `rival` drafts more than the settled choice, for next to no tokens."""
        first, last = self.settled.length, rival.length
        return first < last and self._acceptance[rival.sampled].tokens(first, last).mean < _USELESS

    def _without_useless_drafts(self) -> Choice:
        """Returns the settled choice, shortened if its last drafts add next to no tokens.

        They may cost too little to show in a timing, so a probe would not remove them.
        """
        length, sampled = self.settled
        acceptance = self._acceptance[sampled]
        tokens = 1 + acceptance.tokens(0, length).mean
        for shorter in (Choice(other, sampled) for other in self._load.lengths if other < length):
            lost = acceptance.tokens(shorter.length, length)
            if lost.bound(1) < _USELESS * tokens and self._cost(shorter).mean <= 0:
                return shorter
        return self.settled

    def _gain(self, rival: Choice) -> Estimate:
        """Returns the log of `rival`'s tokens a second over those of the settled choice."""
        ours, theirs = (
            self._acceptance[choice.sampled].tokens(0, choice.length)
            for choice in (self.settled, rival)
        )
        doubt = ours.variance + theirs.variance
        if rival.sampled == self.settled.sampled:  # Their first drafts are the same.
            first, last = sorted((rival.length, self.settled.length))
            doubt = self._acceptance[rival.sampled].tokens(first, last).variance
        cost = self._cost(rival)
        return Estimate(
            math.log((1 + theirs.mean) / (1 + ours.mean)) - cost.mean,
            doubt / (1 + max(ours.mean, theirs.mean)) ** 2 + cost.variance,
        )

    def _cost(self, rival: Choice) -> Estimate:
        """Returns the log of `rival`'s step time over that of the settled choice.

        More drafts count as no faster unless the timings leave no doubt. That can happen, because
        lengths differ in their graphs.
        """
        cost = self._load.costs.of(rival, self._likely_cost(rival), self._now)
        more = rival.length - self.settled.length
        is_odd = more * cost.mean < 0 and cost.mean**2 < 9 * cost.variance
        return Estimate(0.0, cost.variance) if is_odd else cost

    def _likely_cost(self, rival: Choice) -> Estimate:
        """Returns a prior for `_cost`, between a constant time and one that grows as the rows."""
        half = math.log((1 + rival.length) / (1 + self.settled.length)) / 2
        return Estimate(half, half**2 + 0.07**2)
