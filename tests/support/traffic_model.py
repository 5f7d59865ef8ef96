"""A simulated server for the policy: step costs of a roofline, noisy clocks and shifting load."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from ascend_spec.policy.choice import Choice


@dataclass(frozen=True)
class Machine:
    """In units of one read of the target's weights."""

    ridge: int  # The tokens in a step from which it is bound by compute.
    drafter: float  # One pass, as a share of the target's.
    sampling: float = 0.01  # What sampled drafts add to a step.
    row: float = 0.0  # What each verified draft adds, also below the ridge.
    lookup: float = 0.005

    def seconds(self, size, choice):
        target = max(1, size * (choice.length + 1) / self.ridge) + self.row * choice.length
        later_passes = max(choice.shape.passes - 1, 0) * max(1, size / self.ridge)
        sampling = self.sampling * (choice.sampled and choice.length > 0)
        lookup = self.lookup * (bool(choice.lookups) + choice.replaces)
        return (target + self.drafter * (target + later_passes)) * (1 + sampling + lookup)


@dataclass(frozen=True)
class Phase:
    size: int  # The batch wanders about this.
    acceptance: float
    steps: int = 3000
    by_argmax: float | None = None
    copying: float = 0.0  # The share of steps in a passage that is copied from the context.

    def rates(self, choice, copies):
        """By position. A drafter that is any good is better on copied text, as lookup is."""
        rate = self.acceptance if choice.sampled or self.by_argmax is None else self.by_argmax
        if not copies:
            return [rate] * choice.shape.passes + [0.05] * choice.lookups
        own = 0.9 if choice.replaces else rate * (2 - rate)
        return [own] * choice.shape.passes + [0.9] * choice.lookups

    def tokens(self, size, choice):
        return size * (1 + np.dot((1 - self.copying, self.copying), _reach(self, choice).sum(1)))

    def accepted(self, draw, choice, copies):
        return (draw.random((len(copies), 1)) < _reach(self, choice)[copies.astype(int)]).sum(1)


@cache
def _reach(phase, choice):
    """The cumulative rates, outside a copied passage and inside one."""
    return np.cumprod([phase.rates(choice, copies) for copies in (False, True)], axis=1)


@dataclass
class Run:
    """What happened in one phase, by step."""

    machine: Machine
    phase: Phase
    sizes: list = field(default_factory=list)
    choices: list = field(default_factory=list)
    settled: list = field(default_factory=list)

    def speed(self, fixed=None, since=0):
        """Expected tokens a second, of the policy or of a fixed choice."""
        steps = Counter(
            (size, fixed or choice)
            for size, choice in zip(self.sizes[since:], self.choices[since:], strict=True)
        )
        tokens = sum(count * self.phase.tokens(*step) for step, count in steps.items())
        return tokens / sum(count * self.machine.seconds(*step) for step, count in steps.items())

    def best_fixed_speed(self, longest, since=0, lookup=False):
        """With `lookup`, of any shape, and for a faded drafter also with its drafts replaced."""
        has_faded = lookup and self.phase.tokens(1, Choice(1, True)) < 1.5
        return max(
            self.speed(Choice(length, True, lookups, replaces), since)
            for length in range(longest + 1)
            for lookups in range(max(length, 1) if lookup else 1)
            for replaces in {False, has_faded}
        )


def simulate(policy, machine, phases, seed, noise=0.1):
    """As under asynchronous scheduling, the steps around a change of choice have no time."""
    draw, runs, orders = np.random.default_rng(seed), [], []
    for phase in phases:
        run, wander = Run(machine, phase), 0.0
        copies = draw.random(4 * phase.size) < phase.copying
        for _ in range(phase.steps):
            turns = draw.random(len(copies)) < 0.2  # A passage lasts for some steps.
            copies = np.where(turns, draw.random(len(copies)) < phase.copying, copies)
            wander = 0.98 * wander + 0.02 * draw.normal()
            size = max(1, round(phase.size * np.exp(wander)))
            orders = [*orders[-2:], policy.choose(size)]
            choice = orders[0]
            accepted = phase.accepted(draw, choice, copies[:size]).tolist()
            stall = 5 if draw.random() < 0.01 else 1
            seconds = machine.seconds(size, choice) * draw.lognormal(0, noise) * stall
            is_timed = len(set(orders)) == 1 and draw.random() < 0.8  # Others hold a prefill.
            policy.observe(choice, accepted, seconds if is_timed else None)
            run.sizes.append(size)
            run.choices.append(choice)
            run.settled.append(policy.settled)
        runs.append(run)
    return runs
