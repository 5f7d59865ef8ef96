"""A simulated server for the policy: step costs of a roofline, noisy clocks and shifting load."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ascend_spec.policy.draft_policy import Choice


@dataclass(frozen=True)
class Machine:
    """In units of one read of the target's weights."""

    ridge: int  # The tokens in a step from which it is bound by compute.
    drafter: float  # One pass, as a share of the target's.
    sampling: float = 0.01  # What sampled drafts add to a step.

    def seconds(self, size, choice):
        target = max(1, size * (choice.length + 1) / self.ridge)
        later_passes = max(choice.length - 1, 0) * max(1, size / self.ridge)
        sampling = self.sampling * (choice.sampled and choice.length > 0)
        return (target + self.drafter * (target + later_passes)) * (1 + sampling)


@dataclass(frozen=True)
class Phase:
    size: int  # The batch wanders about this.
    acceptance: float
    steps: int = 3000
    by_argmax: float | None = None

    def rate(self, choice):
        return self.acceptance if choice.sampled or self.by_argmax is None else self.by_argmax

    def tokens(self, size, choice):
        return size * sum(self.rate(choice) ** count for count in range(choice.length + 1))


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

    def best_fixed_speed(self, longest, since=0):
        return max(self.speed(Choice(length, True), since) for length in range(longest + 1))


def simulate(policy, machine, phases, seed, noise=0.1):
    """As under asynchronous scheduling, the steps around a change of choice have no time."""
    draw, runs, orders = np.random.default_rng(seed), [], []
    for phase in phases:
        run, wander = Run(machine, phase), 0.0
        for _ in range(phase.steps):
            wander = 0.98 * wander + 0.02 * draw.normal()
            size = max(1, round(phase.size * np.exp(wander)))
            orders = [*orders[-2:], policy.choose(size)]
            choice = orders[0]
            accepted = np.minimum(draw.geometric(1 - phase.rate(choice), size) - 1, choice.length)
            stall = 5 if draw.random() < 0.01 else 1
            seconds = machine.seconds(size, choice) * draw.lognormal(0, noise) * stall
            is_timed = len(set(orders)) == 1 and draw.random() < 0.8  # Others hold a prefill.
            policy.observe(choice, accepted, seconds if is_timed else None)
            run.sizes.append(size)
            run.choices.append(choice)
            run.settled.append(policy.settled)
        runs.append(run)
    return runs
