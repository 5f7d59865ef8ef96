"""Tests for bias, validly at any sample size and however tokens depend on one another.

An event has a stated probability at each token. The likelihood ratio of "its odds are off by a
factor" against "they are right" is a martingale for an exact sampler, and so is the mean over
factors and events. By Ville's inequality that mean passes 1 / a with probability a at most.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

FALSE_ALARM_RATE = 0.005
_NINE_IN_TEN = 1.5  # Standard deviations, with an allowance for the coarse grid of factors.
_LOG_ODDS = np.array([sign * 0.025 * 2**power for power in range(8) for sign in (1, -1)])


@dataclass
class Event:
    probabilities: Counter[float] = field(default_factory=Counter)
    hits: int = 0
    impossible: bool = False

    def record(self, probability: float, happened: bool) -> None:
        self.probabilities[probability] += 1
        self.hits += happened
        self.impossible |= probability == (not happened)

    @property
    def trials(self) -> int:
        return self.probabilities.total()

    @property
    def intended(self) -> float:
        return sum(p * count for p, count in self.probabilities.items()) / self.trials

    @property
    def observed(self) -> float:
        return self.hits / self.trials

    def log_ratios(self) -> np.ndarray:
        if self.impossible:
            return np.full_like(_LOG_ODDS, math.inf)
        p, counts = np.array(list(self.probabilities.items())).T
        return _LOG_ODDS * self.hits - np.log1p(np.expm1(_LOG_ODDS)[:, None] * p) @ counts


@dataclass
class Evidence:
    """Accumulates the evidence of bias over a set of events.

    `num_events` is fixed beforehand; an event that never comes up has a ratio of 1.
    """

    num_events: int
    false_alarm_rate: float = FALSE_ALARM_RATE
    events: dict[str, Event] = field(default_factory=lambda: defaultdict(Event))

    @property
    def biased(self) -> bool:
        ratios = [np.exp(event.log_ratios().clip(max=100)).mean() for event in self.events.values()]
        mean = (sum(ratios) + self.num_events - len(ratios)) / self.num_events
        return bool(mean * self.false_alarm_rate >= 1)

    def smallest_visible_bias(self, name: str) -> float:
        """Returns the shift in an event's frequency that is caught about nine times in ten."""
        event = self.events[name]
        variance = sum(p * (1 - p) * count for p, count in event.probabilities.items())
        needed = math.log(self.num_events * len(_LOG_ODDS) / self.false_alarm_rate)
        # A normal approximation, with Bernstein's term for where the variance is small.
        deviations = math.sqrt(2 * needed) + _NINE_IN_TEN
        return min(1.0, (deviations * math.sqrt(variance) + needed / 3) / event.trials)
