"""Chooses how many drafts to make and to look up, and of which kind, for the most tokens a second.

A load is a range of batch sizes, and each has a settled choice. Now and then a rival choice is
probed for a few steps, and takes its place if it is surely better. A choice rests on past steps
alone, never on a draft that awaits verification, so it cannot bias the output.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ascend_spec.policy.choice import Choice
from ascend_spec.policy.costs import StepCosts, Timing
from ascend_spec.policy.estimates import Estimate, ShapeAcceptance
from ascend_spec.policy.schedule import Shape

_DECIDING_EVERY = 8  # In steps.
_SHORTEST_PROBE, _LONGEST_PROBE, _TIMED_STEPS = 4, 32, 6  # In steps.
_MARGIN = 0.01  # A smaller gain in tokens a second is not worth a change.
_SURELY = 1.0  # In standard deviations.
_USELESS = 0.015  # Drafts that add a smaller share of the tokens are not worth making.
# The share of the time that probes may cost. It halves with each that fails.
_FIRST_BUDGET, _POSSIBLE_BUDGET, _LAST_BUDGET = 0.1, 0.012, 0.004
_LEAST_LOSS = 0.2  # The least that a probed step is charged, as it may run without a graph.
_LEAST_LOSS_AT_ONE_LENGTH = 0.02
_LOAD_RATIO = math.sqrt(2)  # Between the batch sizes of neighbouring loads.
# Rates of the first draft. A drafter has faded once it is surely below one, until above the other.
_FADED, _RECOVERED = 0.5, 0.6


@dataclass
class _Load:
    shapes: Sequence[Shape]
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
        shapes_at: Callable[[int], Sequence[Shape]],  # By batch size: those allowed, rising.
        first: Shape,  # The longest, which is tried first.
        kinds: Sequence[bool],  # Whether drafts are sampled; the first is tried first.
        rescues: bool = False,  # Whether long matches may replace a faded drafter's drafts.
    ) -> None:
        self._shapes_at, self._kinds, self._rescues = shapes_at, kinds, rescues
        self._acceptance = {
            (sampled, replaces): ShapeAcceptance(first.length, replaces)
            for sampled in kinds
            for replaces in {False, rescues}
        }
        self._loads: dict[tuple[int, tuple[Shape, ...]], _Load] = {}
        self._load, self._level = _Load((), Choice(0, kinds[0]).shaped(first)), -2
        self.has_faded = False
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
        self._acceptance[choice.kind].add(choice.shape, accepted)
        if seconds and choice == self.settled:
            self._load.costs.add_settled(Timing(len(accepted), seconds))
        elif seconds and self._probe is not None and choice == self._probe.choice:
            self._probe.timings.append(Timing(len(accepted), seconds))

    def _follow_the_load(self, batch_size: int) -> None:
        level, shapes = math.log(batch_size, _LOAD_RATIO), tuple(self._shapes_at(batch_size))
        # Loads overlap, so that a batch on the edge of two stays with one.
        if abs(level - self._level) < 0.9 and shapes == self._load.shapes:
            return
        if self._probe is not None:
            self._conclude(self._probe)
        self._level, before = round(level), self.settled.shape
        carried = self.settled.shaped(min(shapes, key=lambda shape: math.dist(shape, before)))
        self._load = self._loads.setdefault((self._level, shapes), _Load(shapes, carried))
        if carried != self.settled and self._gain(carried).mean > -_MARGIN:
            self._settle_on(carried)
        self._stop_a_needless_rescue()

    def _watch_the_drafter(self) -> None:
        rate = self._acceptance[self.settled.sampled, False].of_drafter.tokens(0, 1)
        self.has_faded = rate.mean < _RECOVERED if self.has_faded else rate.bound(2.5) < _FADED
        self._stop_a_needless_rescue()

    def _stop_a_needless_rescue(self) -> None:
        if self.settled.replaces and not self.has_faded:
            self._settle_on(self.settled._replace(replaces=False))

    def _consider_a_probe(self) -> None:
        if self._rescues:
            self._watch_the_drafter()
        if (shorter := self._without_useless_drafts()) != self.settled:
            self._settle_on(shorter)
            self._load.budget = _POSSIBLE_BUDGET
        if not (self._load.costs.has_a_baseline and (near := self._rivals(2))):
            return
        gains = self._gains(near)
        hopeful = {rival: gains[rival] for rival in gains if not self._is_useless(rival)}
        likely = [rival for rival, gain in hopeful.items() if gain.mean > _MARGIN]
        possible = [rival for rival, gain in hopeful.items() if gain.bound(1.5) > _MARGIN]
        # So that no wrong estimate lasts. All shapes with lookup teach the same of it.
        neighbours = [rival for rival in self._rivals(1) if rival.lookups <= self.settled.lookups]
        with_more = [rival for rival in near if rival.lookups > self.settled.lookups]
        neighbours += sorted(with_more, key=lambda rival: gains[rival].mean)[-1:]
        load = self._load
        rescue = [rival for rival in near if rival.replaces > self.settled.replaces]
        for rivals, budget in (
            (rescue, load.budget),
            (likely, _FIRST_BUDGET),
            (possible, max(load.budget, _POSSIBLE_BUDGET)),
            (neighbours, load.budget),
        ):
            share = budget / max(len(rivals), 1)
            due = [rival for rival in rivals if load.has_earned(rival, share, self._now)]
            if due:
                self._probe = _Probe(max(due, key=lambda rival: gains[rival].mean), self._now)
                return

    def _is_over(self, probe: _Probe) -> bool:
        steps = self._now - probe.start
        if self._tries_lookup(probe.choice):
            # A small batch shows little of it in a step, so this goes on until it is clear.
            is_due = len(probe.timings) >= _TIMED_STEPS and steps % _SHORTEST_PROBE == 0
            return steps >= _LONGEST_PROBE or (is_due and _is_clear(self._gain(probe.choice)))
        if len(probe.timings) >= _TIMED_STEPS or steps >= _LONGEST_PROBE:
            return True
        # Acceptance alone may show that the other kind of draft loses.
        differs_in_kind = probe.choice.shape == self.settled.shape
        may_end = differs_in_kind and steps >= _SHORTEST_PROBE
        return may_end and self._gain(probe.choice).bound(2) < 0

    def _tries_lookup(self, rival: Choice) -> bool:
        return rival.lookups > self.settled.lookups or rival.replaces > self.settled.replaces

    def _conclude(self, probe: _Probe) -> None:
        self._probe, load = None, self._load
        if is_timed := len(probe.timings) >= _TIMED_STEPS / 2:
            load.costs.add_probe((probe.choice, self.settled), probe.timings, self._now)
        gain = self._gain(probe.choice)
        if is_timed and gain.bound(-_SURELY) > _MARGIN and not self._is_useless(probe.choice):
            self._settle_on(probe.choice)
            return
        cost, settled = math.exp(next(self._costs([probe.choice])).mean), self.settled
        # A long match hardly ever does worse than a faded drafter, whatever a few steps show.
        loss = (
            cost - 1
            if probe.choice.replaces > settled.replaces
            else cost * (1 - math.exp(gain.mean))
        )
        is_smooth = probe.choice.length == settled.length and self._tries_lookup(probe.choice)
        loss = max(loss, _LEAST_LOSS_AT_ONE_LENGTH if is_smooth else _LEAST_LOSS)
        load.probed[probe.choice] = self._now, (self._now - probe.start) * loss
        load.budget = max(load.budget / 2, _LAST_BUDGET)

    def _settle_on(self, choice: Choice) -> None:
        load = self._load
        load.costs.clear_baseline()
        load.settled, load.budget = choice, _FIRST_BUDGET

    def _rivals(self, reach: int) -> list[Choice]:
        """Returns the shapes within `reach` places of the settled one, and the other kinds."""
        settled, shapes = self.settled, self._load.shapes
        near = set(shapes) - {settled.shape}
        for axis, own in enumerate(settled.shape):  # In length, and in passes.
            values = sorted({shape[axis] for shape in shapes})
            within = values[max(values.index(own) - reach, 0) : values.index(own) + reach + 1]
            near = {shape for shape in near if shape[axis] in within}
        rivals = [settled.shaped(shape) for shape in sorted(near)]
        if drafting := [shape for shape in (settled.shape, *shapes) if shape.length]:
            base = settled.shaped(drafting[0])
            rivals += [base._replace(sampled=kind) for kind in self._kinds if kind != base.sampled]
            if self.has_faded:
                rivals.append(base._replace(replaces=not base.replaces))
        return rivals

    def _is_useless(self, rival: Choice) -> bool:
        """Returns whether `rival` drafts more than the settled choice, for next to no tokens."""
        ours, theirs = self.settled.shape, rival.shape
        gained = self._acceptance[rival.kind].tokens(theirs, over=ours)
        return _does_more(theirs, ours) and gained.mean < _USELESS

    def _without_useless_drafts(self) -> Choice:
        """Returns the settled choice, shortened if its last drafts add next to no tokens.

        They may cost too little to show in a timing, so a probe would not remove them.
        """
        settled, acceptance = self.settled, self._acceptance[self.settled.kind]
        tokens = 1 + acceptance.tokens(settled.shape).mean
        for shape in (shape for shape in self._load.shapes if _does_more(settled.shape, shape)):
            lost, shorter = acceptance.tokens(settled.shape, over=shape), settled.shaped(shape)
            if lost.bound(1) < _USELESS * tokens and next(self._costs([shorter])).mean <= 0:
                return shorter
        return settled

    def _gain(self, rival: Choice) -> Estimate:
        return self._gains([rival])[rival]

    def _gains(self, rivals: list[Choice]) -> dict[Choice, Estimate]:
        """Returns the log of each one's tokens a second over those of the settled choice."""
        settled, gains = self.settled, {}
        ours = self._acceptance[settled.kind].tokens(settled.shape)
        for rival, cost in zip(rivals, self._costs(rivals), strict=True):
            theirs = self._acceptance[rival.kind].tokens(rival.shape)
            doubt = ours.variance + theirs.variance
            if rival.kind == settled.kind:  # Their first drafts are the same.
                doubt = self._acceptance[rival.kind].tokens(rival.shape, settled.shape).variance
            gains[rival] = Estimate(
                math.log((1 + theirs.mean) / (1 + ours.mean)) - cost.mean,
                doubt / (1 + max(ours.mean, theirs.mean)) ** 2 + cost.variance,
            )
        return gains

    def _costs(self, rivals: list[Choice]) -> Iterator[Estimate]:
        """Yields the log of each one's step time over that of the settled choice.

        More drafts count as no faster unless the timings leave no doubt. That can happen, because
        shapes differ in their graphs.
        """
        ours, pairs = self.settled.shape, [(rival, self.settled) for rival in rivals]
        for rival, cost in zip(rivals, self._load.costs.of(pairs, self._now), strict=True):
            more = _does_more(rival.shape, ours) - _does_more(ours, rival.shape)
            is_odd = more * cost.mean < 0 and cost.mean**2 < 9 * cost.variance
            yield Estimate(0.0, cost.variance) if is_odd else cost


def _is_clear(gain: Estimate) -> bool:
    return not gain.bound(-_SURELY) < _MARGIN < gain.bound(_SURELY / 2)


def _does_more(shape: Shape, other: Shape) -> bool:
    return shape != other and shape.length >= other.length and shape.passes >= other.passes
